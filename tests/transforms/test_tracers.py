"""`torch.export`, `torch.compile`, `torch.jit.trace` and `FlopCounterMode`."""

import io

import pytest
import torch
from torch.export import Dim, export
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attention
from tests.support import exhaustive_except
from tests.transforms.functions import FUNCTIONS, assert_agree, flex, formula, not_every_third, with_gradients

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has dropped it")
every_name = pytest.mark.parametrize("name", FUNCTIONS)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.module = getattr(function, "module", None)  # a strict export wants its parameters registered

    def forward(self, *arguments):
        return self.function(*arguments)


def other_sizes(name):
    return [{}, {"b": 3}] if name == "flex" else [{}, dict(b=3, q=11, k=19), dict(b=6, q=30, k=33)]


def assert_agrees_at_other_sizes(name, traced):
    function = FUNCTIONS[name]
    for sizes in other_sizes(name):
        arguments = function.arguments(**sizes)
        assert_agree(
            *(with_gradients(f, arguments, function.has_gradient) for f in (traced, function.theirs))
        )


@every_name
@pytest.mark.parametrize("how", ["plain", "strict", "decomposed"])
@exhaustive_except(dict(how="plain"), dict(name=["mods", "sdpa"]))
def test_export_with_dynamic_shapes_and_no_gradient_in_sight(name, how):
    function, letters = FUNCTIONS[name], other_sizes(name)[1]
    dynamic = [
        {i: Dim.DYNAMIC for i, x in enumerate(word) if x in letters} for word in function.shapes.split()
    ]
    with torch.no_grad():
        arguments = tuple(function.arguments())
        program = export(
            Module(function.ours), arguments, dynamic_shapes=(tuple(dynamic),), strict=how == "strict"
        )
    program = program.run_decompositions() if how == "decomposed" else program
    assert "fused_softmax" in program.graph_module.print_readable(False)
    if how == "plain":
        file = io.BytesIO()
        torch.export.save(program, file)
        program = torch.export.load(io.BytesIO(file.getvalue()))
    assert_agrees_at_other_sizes(name, program.module())


@every_name
@pytest.mark.parametrize("backend_name", ["aot_eager", "eager", "inductor"])
@exhaustive_except(
    dict(backend_name="aot_eager", name=["mods", "flex", "layer", "causal layer", "kvcache"]),
    dict(backend_name="eager", name="mods"),
)
def test_one_compiled_graph_for_all_sizes(name, backend_name):
    compiled = torch.compile(FUNCTIONS[name].ours, fullgraph=True, dynamic=True, backend=backend_name)
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        torch.fx.experimental._config.patch(use_duck_shape=False),
    ):
        assert_agrees_at_other_sizes(name, compiled)


def test_a_compiled_mod_follows_its_closure():
    def attend(q, k, v, table, offset, window):
        doubled, last = table * 2, k.shape[1] - 1

        def mod(score, b, h, i, j):
            return torch.where(j == last, 0.0, score.relu() + doubled[h][(i + offset - j).clamp(-9, 9)])

        return attention.flash_attn_func(q, k, v, score_mod=mod, mask_mod=lambda b, h, i, j: i - j < window)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for keys, window in [(7, 3), (9, 4), (12, 2)]:
        *tensors, _ = FUNCTIONS["mods"].arguments(k=keys)
        others = torch.tensor(keys), window
        assert_agree(
            *(with_gradients(lambda *x, f=f, o=others: f(*x, *o), tensors) for f in (compiled, attend))
        )


def test_a_block_mask_made_in_the_graph():
    def attend(q, k, *rest):
        return flex(
            q, k, *rest, create_block_mask(not_every_third, None, None, q.shape[1], k.shape[1], "cpu", 4)
        )

    arguments, compiled = (
        FUNCTIONS["flex"].arguments(),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    )
    assert_agree(*(with_gradients(f, arguments) for f in (compiled, FUNCTIONS["flex"].theirs)))


def test_a_mod_that_breaks_the_graph_still_runs_without_fullgraph():
    def mod(score, b, h, i, j):
        torch._dynamo.graph_break()
        return score * 2

    arguments = FUNCTIONS["flash"].arguments()
    compiled = torch.compile(lambda *qkv: attention.flash_attn_func(*qkv, score_mod=mod), backend="aot_eager")
    assert_agree(compiled(*arguments), formula(*arguments, lambda scores, i, j: scores * 2))


def test_compiled_per_sample_gradients():
    def per_sample(f):
        return torch.func.vmap(torch.func.grad(lambda *x: f(*x).asinh().sum()))

    for name in ("softmax", "flash"):
        ours, theirs, *_ = function = FUNCTIONS[name]
        arguments = [torch.stack([x, -x]) for x in function.arguments()]
        compiled = torch.compile(per_sample(ours), fullgraph=True, backend="aot_eager")
        assert_agree(compiled(*arguments), per_sample(theirs)(*arguments))


@pytest.mark.parametrize("mask", [None, torch.randn(6, 6)], ids=["plain", "mask"])
def test_max_seqlen_may_be_a_tensor_in_a_graph(mask):
    def attend(x, edges):
        longest = edges.diff().max()
        return attention.flash_attn_varlen_func(x, x, x, edges, edges, longest, longest, attn_mask=mask)

    x, edges = torch.randn(9, 2, 8), torch.tensor([0, 3, 9], dtype=torch.int32)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(x, edges), attend(x, edges))


@needs_jit
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@every_name
def test_jit_trace(name):
    traced = torch.jit.trace(Module(FUNCTIONS[name].ours), FUNCTIONS[name].arguments(), check_trace=False)
    assert_agrees_at_other_sizes(name, traced)


@needs_jit
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_that_has_kept_the_scale_refuses_other_heads():
    function = FUNCTIONS["flash"]
    with pytest.raises(RuntimeError, match=r"softmax_scale is 0.25, but torch.jit.trace has kept"):
        torch.jit.trace(Module(function.ours), function.arguments())(*function.arguments(d=16))


# The formulas give a sink a key of its own, and score the keys that sparse attention leaves out.
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if not name.endswith(("sink", "sparse"))])
def test_flops_are_counted_as_pytorch_counts_them(name):
    function = FUNCTIONS[name]
    arguments, counts, results = function.arguments(), [], []
    for f in function[:2]:
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            results.append(f(*arguments))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    assert_agree(*results)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_linear_loss_and_its_backward_count_as_a_linear_layer(reduction):
    function, counts = FUNCTIONS[f"linear_cross_entropy {reduction}"], []
    for f in function[:2]:
        with FlopCounterMode(display=False) as counter:
            with_gradients(f, function.arguments())
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_the_backwards_flops_are_those_of_pytorchs_fused_kernel():
    q, k = torch.randn(2, 4, 5, 8, requires_grad=True), torch.randn(2, 4, 7, 8)
    with FlopCounterMode(display=False) as counter:
        attention.scaled_dot_product_attention(q, k, k).sum().backward()
    shapes = q.shape, k.shape, k.shape
    formulas = torch.utils.flop_counter
    assert counter.get_total_flops() == formulas.sdpa_flop_count(*shapes) + formulas.sdpa_backward_flop_count(
        q.shape, *shapes
    )


def test_compiled_autograd_and_checkpointing_with_a_mod():
    ours, theirs, *_ = function = FUNCTIONS["mods"]
    arguments = function.arguments()
    checkpointed = torch.compile(
        lambda *x: checkpoint(ours, *x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_agree(with_gradients(checkpointed, arguments), with_gradients(theirs, arguments))
    ours, theirs, *_ = function = FUNCTIONS["flash"]
    arguments = function.arguments()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        actual = with_gradients(ours, arguments)
    assert_agree(actual, with_gradients(theirs, arguments))


def test_a_compiled_mod_keeps_a_changing_floats_precision():
    def attend(x, since):
        return attention.flash_attn_func(x, x, x, mask_mod=lambda b, h, i, j: times[j] > since)

    x, times = torch.randn(1, 9, 2, 8), 1.7e9 + torch.arange(9, dtype=torch.float64)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    for since in (1.7e9 + 0.5, 1.7e9 + 3.5, 1.7e9 + 6.5):
        assert torch.equal(compiled(x, since), attend(x, since))
