"""Inputs for attention, and their comparison with float64."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from attention import flash_attn_func, flash_attn_varlen_func, reference
from attention.api import checks
from attention.options import UNBOUNDED, Lengths
from attention.plan import launches
from attention.plan.backends import backend_for
from attention.plan.protocols import DecodeRequest
from attention.plan.workload import Workload
from attention.problem import Problem
from fused_softmax.runtime.launching.pages import meta
from tests.support import INF, assert_accurate

LEARNED = ("attn_mask", "learnable_sink")


def workload(q_shape, k_shape, dtype, **indices):
    """A call with these shapes and no options."""
    q, k = meta(q_shape, dtype), meta(k_shape, dtype)
    return Workload(Problem(q, k, k, Lengths(q_shape[1], k_shape[1], **indices)))


def planned_decode(target, q_shape, k_shape, dtype):
    """The decode kernel's spec and scalars for such a call. Nothing is compiled."""
    with mock.patch.object(launches, "bind") as bind:
        backend_for(target).decode(workload(q_shape, k_shape, dtype), DecodeRequest(UNBOUNDED, num_splits=0))
    (_, spec), scalars = bind.call_args_list[0]
    return spec, scalars


@contextmanager
def counted_plans():
    """Gives a function that says how many calls have been validated, and how many planned."""
    with (
        mock.patch.object(checks, "check_keys", wraps=checks.check_keys) as validate,
        mock.patch("attention.plan.backend_for", wraps=backend_for) as plan,
    ):
        yield lambda: (validate.call_count, plan.call_count)


def inputs(backend, queries, keys, dim=64, heads=2, kv_heads=2, batch=1, dtype=None):
    k, v = backend.randn(2, batch, keys, kv_heads, dim, dtype=dtype)
    return backend.randn(batch, queries, heads, dim, dtype=dtype), k, v


def scalars(backend, values, dim=64):
    """One head of one sequence, each token's value repeated over the head dimension."""
    return backend.tensor(values)[None, :, None, None].repeat(1, 1, 1, dim)


def int32(backend, values):
    return backend.tensor(values, torch.int32)


def boundaries(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


def dense(q, k, v, **options):
    return flash_attn_func(q, k, v, **options, return_lse=True)


def has_token_sinks(options):
    return "learnable_sink" in options and options["learnable_sink"].dim() > 1


def packed(lengths):
    """`dense` on the first (queries, keys) of each sequence, by way of `flash_attn_varlen_func`."""
    queries, keys = zip(*lengths, strict=True)

    def attend(q, k, v, **options):
        tokens = [
            torch.cat([row[:n] for row, n in zip(x, counts, strict=True)])
            for x, counts in ((q, queries), (k, keys), (v, keys))
        ]
        if has_token_sinks(options):
            rows = zip(options["learnable_sink"], queries, strict=True)
            options["learnable_sink"] = torch.cat([row[:, :count] for row, count in rows], 1)
        edges = boundaries(queries, q.device), boundaries(keys, q.device)
        out, lse = flash_attn_varlen_func(*tokens, *edges, q.shape[1], k.shape[1], **options, return_lse=True)
        return padded(out.split(queries), lse.split(queries, 1), q.shape[1])

    return attend


def one_by_one(formula, lengths):
    """`formula` on the first (queries, keys) of each sequence."""

    def attend(q, k, v, **options):
        results = []
        for b, (queries, keys) in enumerate(lengths):
            own = dict(options)
            for name in ("attn_mask", "survivors"):
                if name in own:
                    own[name] = own[name].expand(len(q), *own[name].shape[1:])[b, None, :, :queries, :keys]
            if has_token_sinks(own):
                own["learnable_sink"] = own["learnable_sink"][b, None, :, :queries]
            if "alibi_slopes" in own:
                own["alibi_slopes"] = own["alibi_slopes"].expand(len(q), -1)[b]
            for name in own.keys() & {"score_mod", "mask_mod"}:
                own[name] = lambda *args, mod=own[name], b=b: mod(*args[:-4], args[-4] + b, *args[-3:])
            results.append(formula(q[b, None, :queries], k[b, None, :keys], v[b, None, :keys], **own))
        return padded([out[0] for out, _ in results], [lse[0] for _, lse in results], q.shape[1])

    return attend


def padded(outs, lses, length):
    return (
        torch.stack([F.pad(out, (0, 0, 0, 0, 0, length - len(out))) for out in outs]),
        torch.stack([F.pad(lse, (0, length - lse.shape[1]), value=-INF) for lse in lses]),
    )


def with_gradients(attend, tensors, options, dout, dlse, dtype=None):
    """The results by name. With `dtype`, the differentiable inputs are converted to it first."""
    learned = {name: x for name, x in options.items() if name in LEARNED and x.is_floating_point()}
    if "alibi_slopes" in options and options["alibi_slopes"].requires_grad:  # that takes a kernel of its own
        learned["alibi_slopes"] = options["alibi_slopes"]
    leaves = {**dict(zip("qkv", tensors, strict=True)), **learned}
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
    out, lse = attend(**{**options, **leaves})
    grads = torch.autograd.grad((out, lse), list(leaves.values()), (dout.to(out.dtype), dlse.to(lse.dtype)))
    return {"out": out, "lse": lse} | {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def random_gradients(q, v):
    dout = torch.randn(*q.shape[:3], v.shape[3]).to(q.device, q.dtype)
    return dout, torch.randn(q.shape[0], q.shape[2], q.shape[1]).to(q.device, q.dtype)


def check_with_gradients(q, k, v, lengths=None, survivors=None, judge=assert_accurate, **options):
    """Returns the results. Any dropout is seeded with 0."""
    upstream = random_gradients(q, v)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        actual = with_gradients(packed(lengths) if lengths else dense, (q, k, v), options, *upstream)
    options = {name: value for name, value in options.items() if name != "deterministic"}
    options |= {} if survivors is None else {"survivors": survivors}
    formula = one_by_one(reference.attention, lengths) if lengths else reference.attention
    exact, plain, single = (
        with_gradients(formula, (q, k, v), {**options, "dtype": dtype}, *upstream, dtype)
        for dtype in (torch.float64, q.dtype, torch.float32)
    )
    for name, result in actual.items():
        peer = single if name == "lse" else plain
        judge(result, exact[name], peer[name], 3 if name.startswith("d") else 2, name)
    return actual
