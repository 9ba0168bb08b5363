"""The steps of a mod that are computed once per tile, query, key or diagonal."""

from dataclasses import replace

import pytest
import torch

from attention import flash_attn_func
from attention.kernels.gpu.specs import CudaSurvey
from attention.kernels.variant import Variant
from attention.mods.program import decode
from attention.mods.stages import Stage, reads, stages_of
from attention.mods.tracing import trace
from attention.plan.backends import chosen_kernel
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from benchmarks import sass
from fused_softmax.runtime.targets import Gpu
from tests.attention.problems import check_with_gradients, inputs
from tests.attention.test_learned_mods import check
from tests.support import Backend, exhaustive, exhaustive_except, on, quick

CPU = Backend("cpu")
TABLE = torch.zeros(4, 9)


def traced(function):
    return trace("score_mod", lambda s, *indices: function(*indices), torch.device("cpu"), [])


@pytest.mark.parametrize(
    ("function", "stage"),
    [
        (lambda b, h, i, j: TABLE[h, b].exp(), Stage.TILE),
        (lambda b, h, i, j: TABLE[h, i // 7] + b, Stage.QUERY),
        (lambda b, h, i, j: j % 5 * h, Stage.KEY),
        (lambda b, h, i, j: TABLE[h, (j - i).abs().log().long()], Stage.DIAGONAL),
        (lambda b, h, i, j: 2 * (i + h) + 3 - j * 2, Stage.DIAGONAL),
        (lambda b, h, i, j: torch.where(j > i, -i + j, b), Stage.DIAGONAL),
        (lambda b, h, i, j: i + j, Stage.SCORE),
        (lambda b, h, i, j: 2 * i - j, Stage.SCORE),
        (lambda b, h, i, j: h * i - j, Stage.SCORE),
        (lambda b, h, i, j: i // 2 - j // 2, Stage.SCORE),
        (lambda b, h, i, j: i.float() - j.float(), Stage.SCORE),  # each rounds, from 2^24 on
        (lambda b, h, i, j: i.to(torch.int8).long() - j, Stage.SCORE),
        (lambda b, h, i, j: (i - j) * i, Stage.SCORE),
    ],
)
@quick
def test_a_steps_stage(function, stage):
    assert stages_of(decode(traced(function)), (), has_diagonals=True)[-1] is stage


@quick
def test_what_is_not_hoisted():
    steps = decode(traced(lambda b, h, i, j: TABLE[h, i - j] * 2))
    assert stages_of(steps, (), has_diagonals=False)[-1] is Stage.SCORE
    stages = stages_of(steps, (0,), has_diagonals=True)
    assert stages[-1] is Stage.SCORE and stages[[step.op for step in steps].index("load")] is Stage.DIAGONAL


@quick
def test_which_inputs_a_mod_reads():
    program = traced(lambda b, h, i, j: i + h)
    assert reads(program, "head") and not reads(program, "batch")


def at_every_stage(per_head, per_query, per_key, buckets):
    def mod(s, b, h, i, j):
        bucket = (j > i) * 6 + ((i - j).abs() + 1.5).log().long()
        return s * per_query[i // 3].sigmoid() + buckets[h, bucket] * per_head[h] + per_key[j % 50]

    return mod


def tables(backend):
    return [backend.randn(*shape, dtype=torch.float32) for shape in [(2,), (50,), (50,), (2, 13)]]


@exhaustive_except(backend=["cpu", "sm_80"])
def test_learned_tensors_at_every_stage(backend):
    for queries, keys in [(150, 333), (67, 5)]:
        check(inputs(backend, queries, keys, batch=2), at_every_stage, tables(backend))


@on("sm_80", "sm_90a")
@exhaustive_except(backend="sm_80")
def test_a_warp_looks_up_a_diagonal_once_for_several_scores(backend, traffic):
    flash_attn_func(*inputs(backend, 128, 256), score_mod=at_every_stage(*tables(backend)))
    (moved,) = traffic.values()
    assert 0 < moved["captured1"] <= 4 * (2 * 128 * 256) / 5  # `buckets`, which the mod reads second


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@exhaustive_except(arch="sm_80")
def test_a_gpu_thread_reads_a_document_once_per_row_and_column_and_nothing_spills(arch):
    """The compiler does that hoisting, so only the SASS shows it."""
    ids = torch.arange(9)
    program = trace("mask_mod", lambda b, h, i, j: ids[i] == ids[j], ids.device, [])
    mask = Variant("", mask_mod=program, captured=(("int64", 1),))
    variant = replace(mask, dtype="bfloat16", optional=(("block_lists", "int32"),))
    spec = chosen_kernel(Gpu.named(arch), KernelCase(Program.FORWARD, variant, (128, 128)))
    forward, survey = (sass.assemble(each, arch) for each in (spec, CudaSurvey(mask)))
    scores = spec.queries * spec.keys // spec.threads  # of a thread, in two rows
    assert forward.mix["LDG"] <= scores // 2 + 4  # two more read the list
    assert forward.spilled_bytes == survey.spilled_bytes == 0


@exhaustive
def test_division_by_a_constant_keeps_its_sign_and_range():
    large = torch.tensor([-(2**40) - 5, 2**33 + 1, -7, 2**31])

    def score_mod(s, b, h, i, j):
        return s + (large[i % 4] // 3 + (i - j) // 5 + (j - 20).int() // 2) % 7

    check_with_gradients(*inputs(CPU, 70, 90), score_mod=score_mod)
