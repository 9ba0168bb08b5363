"""An option is honoured or refused, never ignored. These tests take in each new descriptor by themselves."""

import pytest
import torch

from attention import ops
from attention.api.arguments import Options
from attention.descriptors import Descriptor, Number, OptionalTensor
from attention.effects import (
    APPEND_EFFECTS,
    BACKWARD_EFFECTS,
    DECODE_EFFECTS,
    FORWARD_EFFECTS,
    TANGENT_EFFECTS,
    Effect,
)
from attention.kernels.cpu.specs import CpuAppend, CpuBackward, CpuDecode, CpuForward
from attention.kernels.variant import Variant
from attention.options import (
    BLOCK_LISTS,
    BLOCK_TABLE,
    BLOCKS,
    CACHE_SEQLENS,
    COS,
    CU_SEQLENS_K_NEW,
    CU_SEQLENS_Q,
    DCAPTURED,
    DMASK,
    DWEIGHTS,
    KEY_LISTS,
    MAX_SCORE,
    OPTIONAL_TANGENTS,
    PROBABILITIES,
    QUERY_POSITIONS,
    ROTARY_SEQLENS,
    SEED,
    SEQUSED_Q,
    SIN,
    TILE_KINDS,
)
from attention.plan.backends import chosen_kernel
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from attention.problem import GROUPS, OPTIONS, Problem, arguments_of, problem_of
from fused_softmax.runtime.targets import Gpu

# The options that the forward takes as a parameter. A mod is compiled in, and `blocks` is `block_lists`.
PARAMETERS = [
    x
    for x in OPTIONS
    if isinstance(x, OptionalTensor | Number) and x.effect in FORWARD_EFFECTS and x is not BLOCKS
]
COMPANIONS = {SEQUSED_Q: [CU_SEQLENS_Q], CU_SEQLENS_K_NEW: [CACHE_SEQLENS]}  # which the API insists on


def variant_with(*options, dtype=torch.float32):
    x = torch.zeros(1, 1, 1, 64, dtype=dtype)
    arguments = arguments_of(Problem(x, x, x))
    for option in options:
        is_tensor = isinstance(option, OptionalTensor)
        value = (
            torch.zeros([1] * len(option.axes), dtype=option.dtypes[-1]) if is_tensor else option.default + 1
        )
        arguments[option.name] = value
    return Variant.of(problem_of(arguments))


def test_each_descriptor_has_a_field_and_its_default():
    in_no_group = {COS, SIN, ROTARY_SEQLENS, BLOCK_LISTS, KEY_LISTS, DMASK, PROBABILITIES, DCAPTURED}
    in_no_group |= {QUERY_POSITIONS, DWEIGHTS, MAX_SCORE, TILE_KINDS, *OPTIONAL_TANGENTS}
    assert set(Descriptor.by_name.values()) - set(OPTIONS) == in_no_group
    for group in GROUPS.values():
        assert group()._asdict() == {name: Descriptor.by_name[name].default for name in group._fields}


def test_each_number_with_an_effect_is_a_public_option():
    numbers = [option for option in OPTIONS if isinstance(option, Number) and option.effect]
    assert {number.argument: number.default for number in numbers}.items() <= Options()._asdict().items()


def test_each_option_is_a_parameter_of_each_op():
    for op in ops.ATTENTION_OPS:
        assert {option.name for option in OPTIONS} <= {x.name for x in op.overload._schema.arguments}


def test_each_effect_has_a_kernel():
    assert FORWARD_EFFECTS | DECODE_EFFECTS | BACKWARD_EFFECTS | TANGENT_EFFECTS | APPEND_EFFECTS == set(
        Effect
    )


@pytest.mark.parametrize("option", PARAMETERS, ids=lambda option: option.name)
def test_the_forward_kernel_reads_each_option(option):
    """It fails if an option has a descriptor, but nothing in kernels/common/ gives it its effect."""
    from tvm import tirx

    program = CpuForward(variant_with(option, *COMPANIONS.get(option, [])), 64, 256, "fma").build()
    read = set()

    def note(node):
        if isinstance(node, tirx.BufferLoad):
            read.add(node.buffer.name)
        elif isinstance(node, tirx.Var):
            read.add(node.name)

    tirx.stmt_functor.post_order_visit(program.body, note)
    assert option.name in read


@pytest.mark.parametrize(
    ("program", "on_cpu", "option"),
    [(Program.DECODE, CpuDecode, SEED), (Program.BACKWARD, CpuBackward, BLOCK_TABLE)],
)
def test_a_kernel_refuses_an_option_that_it_does_not_implement(program, on_cpu, option):
    variant = variant_with(option, dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match=f"does not implement {option.name}"):
        on_cpu(variant, 64, 256, "fma")
    for arch in ("sm_80", "sm_90a"):
        with pytest.raises(NotImplementedError, match=f"does not implement {option.name}"):
            chosen_kernel(Gpu.named(arch), KernelCase(program, variant, (64, 64)))


def test_the_append_refuses_an_option_that_it_does_not_implement():
    with pytest.raises(NotImplementedError, match="does not implement seed"):
        CpuAppend(variant_with(SEED), interleaved=False)


def test_an_effect_that_no_rule_names_gets_no_fast_path(monkeypatch):
    monkeypatch.setitem(Descriptor.by_name, "novel", None)  # so that the descriptor is forgotten afterwards
    novel = Number("novel", default=0, effect="a new effect")
    variant = Variant("bfloat16", numbers=(novel.name,))
    assert not variant.has_bare_scores and not variant.unrolls_scores
    assert variant.is_register_heavy and variant.grad_needs_scores
    with pytest.raises(NotImplementedError, match="does not implement novel"):
        CpuForward(variant, 64, 256, "fma")
