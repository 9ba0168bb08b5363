"""Attention's forward mode and second derivatives by each route, and their comparison with float64."""

from functools import partial

import torch
from torch.func import grad, jvp

from attention import reference
from tests.attention.problems import dense, one_by_one, packed, random_gradients
from tests.support import assert_as_promised

_DIFFERENTIABLE = ("attn_mask", "learnable_sink", "alibi_slopes")


def _dot(tensors, others):
    return sum((x.to(y.dtype) * y).sum() for x, y in zip(tensors, others, strict=True))


def _finite(out, lse):
    """An empty row's LSE is -inf, and has no derivative."""
    return out, lse.masked_fill(lse == -torch.inf, 0)


def forward_mode(attend, inputs, tangents, upstream):
    results, result_tangents = jvp(lambda *xs: attend(*xs), inputs, tangents)
    return *results, *result_tangents


def reverse_over_reverse(attend, inputs, tangents, upstream):
    """Also the gradients by `upstream`, which are the JVP."""
    leaves = [x.detach().requires_grad_() for x in (*inputs, *upstream)]
    inputs, upstream = leaves[: len(inputs)], leaves[len(inputs) :]
    results = attend(*inputs)
    upstream_as_results = [x.to(result.dtype) for x, result in zip(upstream, results, strict=True)]
    gradients = torch.autograd.grad(results, inputs, upstream_as_results, create_graph=True)
    return torch.autograd.grad(gradients, leaves, tangents)


def forward_over_reverse(attend, inputs, tangents, upstream):
    """The loss is not linear, so dO has a tangent too."""

    def loss(*xs):
        results = _finite(*attend(*xs))
        return _dot(upstream, results) + 0.5 * results[0].square().sum()

    return jvp(grad(loss, tuple(range(len(inputs)))), inputs, tangents)[1]


def reverse_over_forward(attend, inputs, tangents, upstream):
    """Also the gradients by the tangents."""
    leaves = [x.detach().requires_grad_() for x in (*inputs, *tangents)]
    (out, _), result_tangents = jvp(attend, tuple(leaves[: len(inputs)]), tuple(leaves[len(inputs) :]))
    return torch.autograd.grad(_dot(upstream, result_tangents) + _dot(upstream[:1], [out]), leaves)


ROUTES = (forward_mode, reverse_over_reverse, forward_over_reverse, reverse_over_forward)


def check_derivatives(
    q, k, v, *, routes=ROUTES, lengths=None, survivors=None, table=None, judge=assert_as_promised, **options
):
    """Compares each route with float64. `score_mod` makes the mod from any `table`. Dropout has seed 0."""
    learned = {name: x for name, x in options.items() if name in _DIFFERENTIABLE and x.is_floating_point()}
    if table is not None:
        learned["table"] = table
    inputs = (q, k, v, *learned.values())
    tangents = tuple(torch.randn(x.shape).to(x) for x in inputs)
    upstream = random_gradients(q, v)

    def attend(function, q, k, v, *rest):
        own = options | dict(zip(learned, rest, strict=True))
        if table is not None:
            own["score_mod"] = own["score_mod"](own.pop("table"))
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return function(q, k, v, **own)

    def formula(*heads, deterministic=False, **own):
        own |= {} if survivors is None else {"survivors": survivors}
        function = one_by_one(reference.attention, lengths) if lengths else reference.attention
        return function(*heads, **own, dtype=heads[0].dtype)

    def expected(route, dtype):
        converted = (tuple(x.to(dtype) for x in group) for group in (inputs, tangents, upstream))
        return route(partial(attend, formula), *converted)

    for route in routes:
        actual = route(partial(attend, packed(lengths) if lengths else dense), inputs, tangents, upstream)
        exact, plain = expected(route, torch.float64), expected(route, q.dtype)
        for number, results in enumerate(zip(actual, exact, plain, strict=True)):
            judge(*results, 3, f"result {number} of {route.__name__}")
