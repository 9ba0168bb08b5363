"""What `python -m benchmarks.codegen --loops` counts, mostly on listings short enough to check by eye."""

import subprocess
from functools import partial

import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from benchmarks import flash4, main_loops
from benchmarks.flash4 import TiledKernel
from benchmarks.iterations import count_iterations, fast_path
from benchmarks.listing import Listing
from fused_softmax.tools.isolation import Failure, isolated
from tests.support import exhaustive, python

POLL = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0;"
PRODUCT, WEIGHTS = "HGMMA.64x8x16.F32 R0, gdesc[UR4], R0;", "MUFU.EX2 R0, R0;" * 4
MASK, SCALE, SHIFT = "FSEL R0, R0, -INF , P1;" * 4, "FMUL R8, R8, R9;" * 6, "FADD R0, R0, -R9;" * 4
ATTRIBUTES = "EIATTR_REGCOUNT\n.word 0xa8\nEIATTR_FRAME_SIZE\n.word 0x10\n"


def listing(code):
    """A listing of `code`, in which "name:" is a label, and "BRA name" goes there."""
    lines = [ATTRIBUTES]
    for statement in f"NOP; {code} EXIT;".replace(":", ":;").split(";"):
        before, branches, label = statement.strip().rpartition("BRA ")
        if label.endswith(":"):
            lines.append(f".L_{label}")
        elif label:
            lines.append(f"  /*0000*/  {before}BRA `(.L_{label}) ;" if branches else f"  /*0000*/  {label} ;")
    return Listing("\n".join(lines))


def counts(code):
    found = count_iterations(listing(code))
    return found.unmasked.total(), found.masked.total(), found.rescaling.total()


def loop(body, name="main"):
    """A main loop around `body`. Its MMA, exponentials and branch back are 6 instructions."""
    return f"{name}: {PRODUCT} {body} {WEIGHTS} @P0 BRA {name};"


def arm(name, body):
    return f"@P0 BRA {name}; {body} {name}:"


MASKED = arm("unmasked", MASK)
BULK_COPY = "UIMAD UR4, UR5, UR6, URZ; UBLKRED.G.S.ADD.F32.RN [UR4], [UR8], UR6;"
VOTE = "VOTE.ANY P0, P1;"
HUGE = VOTE + arm("small", SHIFT + arm("inside", "LDG.E R9, [R2];"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (MASKED, (7, 11, 7)),
        (f"@P1 BRA masked; @P0 BRA inside; masked: {MASK} inside:", (8, 12, 8)),
        (MASK + SCALE, (16, 16, 16)),
        (MASKED + arm("same", "SHFL.BFLY PT, R1, R0;") + arm("kept", SCALE), (9, 13, 16)),
        (MASKED + arm("same", f"SHFL.BFLY PT, R1, R0; {VOTE} @P0 BRA same; {SHIFT}"), (8, 12, 11)),
        (MASKED + HUGE, (9, 13, 9)),
        (MASKED + arm("unbiased", SHIFT), (12, 16, 12)),
        (MASKED + arm("others", BULK_COPY), (10, 14, 10)),
        (f"@P0 BRA plain; {MASK} BRA joined; plain: NOP; NOP; joined:", (9, 12, 9)),
        (MASKED + f"again: {POLL} @!P0 BRA again;", (9, 13, 9)),
        (MASKED + POLL + arm("ready", f"again: {POLL} @!P0 BRA again;"), (9, 13, 9)),
    ],
    ids=[
        "mask",
        "two ways in",
        "flat",
        "rescale",
        "nested",
        "huge",
        "bias",
        "one lane",
        "either",
        "poll",
        "second try",
    ],
)
def test_which_branches_an_iteration_takes(body, expected):
    assert counts(loop(body)) == expected


def test_the_loop_over_tiles_and_the_waits_out_of_line_are_not_counted():
    inner = loop(f"{POLL} @!P0 BRA spin; ready: {MASKED}")
    tiles = loop(MASKED.replace("unmasked", "first") + SCALE + inner, "tile")
    assert counts(f"{tiles} EXIT; spin: {POLL} @!P0 BRA spin; BRA ready;") == (9, 13, 9)


def test_only_the_path_for_huge_scores_is_left_out_of_a_loops_code():
    found = listing(loop(HUGE + arm("unbiased", "LDG.E.U16 R9, [R2];" + SHIFT)))
    opcodes = [found.instructions[at].opcode for at in fast_path(found, *found.main_loops())]
    assert [opcode for opcode in opcodes if opcode.startswith("LDG")] == ["LDG.E.U16"]


def test_masked_tiles_may_have_their_own_loop():
    assert counts(loop(MASK + SCALE, "masked") + loop(SCALE)) == (12, 16, 12)


def test_a_mask_that_is_not_recognised_is_an_error():
    with pytest.raises(ValueError, match="no loop with products, exponentials and a mask"):
        counts(loop(arm("unmasked", "FSEL R0, R0, R9, P1;" * 4)))


def test_registers_and_stack_are_read_from_a_cubin(tmp_path):
    (tmp_path / "kernel.ptx").write_text("""
        .version 8.0
        .target sm_90a
        .address_size 64
        .entry kernel(.param .u32 index) .maxntid 384 .minnctapersm 1 {
            .local .align 4 .b8 array[48];
            .reg .b32 %at, %start;
            setmaxnreg.inc.sync.aligned.u32 232;
            ld.param.u32 %at, [index];
            mov.u32 %start, array;
            add.u32 %at, %at, %start;
            st.local.u32 [%at], %at;
            ld.local.u32 %at, [array];
            nanosleep.u32 %at;
        }
    """)
    ptxas = find_nvidia_binary_utility("ptxas")
    subprocess.run([ptxas, "-arch=sm_90a", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    found = Listing.of(tmp_path / "kernel.cubin")
    assert (found.registers, found.stack_bytes) == (232, 48)


@pytest.fixture
def report(monkeypatch):
    """Makes the report for a kernel of ours with 4 scores to a thread, and a given FlashAttention 4's."""

    def report(theirs, obstacle=None):
        monkeypatch.setattr(main_loops, "on_all_cores", lambda works, _: [work() for work in works])
        monkeypatch.setattr(
            main_loops, "our_kernel", lambda *_: TiledKernel(listing(loop(MASKED)), 64, 8, 128)
        )
        monkeypatch.setattr(flash4, "compile_kernel", lambda *_: theirs)
        monkeypatch.setattr(flash4, "obstacle", lambda: obstacle)
        text, failures = main_loops.report(["backward 64"])
        assert not failures
        return " ".join(text.split())

    return report


def test_tiles_of_different_shapes_are_compared_by_score(report):
    text = report(TiledKernel(listing(loop(MASK)), 64, 16, 128))
    assert "| ours | 64 x 8 on 128 | 168 | 16 | 7 (1.75) | 11 (2.75) |" in text
    assert "| FA4 | 64 x 16 on 128 | 168 | 16 | 10 (1.25) | 10 (1.25) |" in text
    assert "| 140% | 220% |" in text


def test_our_counts_are_printed_without_the_peers(report):
    for text in (report(Failure("no such module")), report(None, obstacle="no such module")):
        assert "7 (1.75)" in text and "no such module" in text and "%" not in text


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setattr(flash4.util, "find_spec", lambda name: None)
    assert "pip install triton" in flash4.obstacle()


@exhaustive
def test_flash_attention_4s_kernel_is_counted():
    obstacle = flash4.obstacle()
    if obstacle:
        pytest.skip(obstacle)
    kernel = isolated(partial(flash4.compile_kernel, "forward", 128), 600)
    found, scores = count_iterations(kernel.listing), kernel.queries * kernel.keys // kernel.threads
    assert scores <= found.unmasked["MUFU"] < 1.1 * scores
    assert found.unmasked["FSEL"] < scores <= found.masked["FSEL"]


@exhaustive
def test_the_command():
    printed = python(
        "-m", "benchmarks.codegen", "--loops", "--arch", "sm_90a", "--only", "forward 128"
    ).stdout
    assert "Rescaling" in printed and ("FA4 is" in printed) != ("is left out" in printed)
