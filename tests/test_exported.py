"""Programs that a release exported load in every later one, and give the same results.

released/write_programs.py made each archive, with the commit that its name gives.
"""

import functools
import io
import tarfile

import pytest
import torch
import torch.distributed as dist

import attention.ops  # noqa: F401 (it registers the ops)
from fused_softmax.runtime.pytorch.op import Op
from tests.support import ROOT, exhaustive, exhaustive_except, in_a_group, quick
from tests.transforms.functions import FUNCTIONS, assert_agree, with_gradients

ARCHIVES = sorted(path.name for path in (ROOT / "tests/released").glob("programs-*.tar.xz"))
NEEDS_A_GROUP = "sharded classes"


@functools.cache
def files_in(archive):
    with tarfile.open(ROOT / "tests/released" / archive) as opened:
        return {member.name: opened.extractfile(member).read() for member in opened}


PROGRAMS = [
    (archive, name.removesuffix(".pt2"))
    for archive in ARCHIVES
    for name in files_in(archive)
    if name.endswith(".pt2")
]
USUAL_PROGRAMS = [name for _, name in PROGRAMS if name.startswith("gradients")]
USUAL_PROGRAMS += ["mods", "var", "cumsum", "linear_cross_entropy mean", "sdpa", "kvcache", "decode", "merge"]


def assert_gives_its_results(archive, name, stored=None):
    program = torch.export.load(io.BytesIO(stored or files_in(archive)[f"{name}.pt2"]))
    module, arguments = program.module(), program.example_inputs[0]
    torch.manual_seed(0)
    assert_agree(module(*arguments), torch.load(io.BytesIO(files_in(archive)["results.pt"]))[name])
    return module


@pytest.mark.parametrize(("archive", "name"), [each for each in PROGRAMS if each[1] != NEEDS_A_GROUP])
@exhaustive_except(name=USUAL_PROGRAMS)
def test_a_program_gives_its_results_and_trains_at_another_size(archive, name):
    module = assert_gives_its_results(archive, name)
    if name in FUNCTIONS:
        function = FUNCTIONS[name]
        arguments = function.arguments(b=3)
        assert_agree(
            *(with_gradients(f, arguments, function.has_gradient) for f in (module, function.theirs))
        )


def run_the_sharded_programs(rank, ranks):
    assert dist.get_world_size() == 1
    for archive in ARCHIVES:
        assert_gives_its_results(archive, NEEDS_A_GROUP)


@exhaustive
def test_a_program_with_a_process_group(tmp_path):
    in_a_group(1, [run_the_sharded_programs], tmp_path)


@quick
def test_every_op_is_in_some_program():
    stored = b"".join(files_in(archive)[f"{name}.pt2"] for archive, name in PROGRAMS)
    # The test of descriptors registers an op of its own.
    library = [name for name in Op.by_name if not name.startswith("grown_")]
    assert [name for name in library if f"fused_softmax.{name}.default".encode() not in stored] == []


def fits(old, new):
    """Whether every call of the old schema is one of the new: it only adds defaults, at the end."""
    kept, added = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
    is_kept = described(kept) == described(old.arguments) and described(new.returns) == described(old.returns)
    return is_kept and all(x.has_default_value() for x in added)


def described(parameters):
    return [(x.name, str(x.real_type), x.is_write, x.kwarg_only, x.default_value) for x in parameters]


@pytest.mark.parametrize("archive", ARCHIVES)
@quick
def test_a_schema_grows_only_by_defaults_at_its_end(archive):
    for line in files_in(archive)["schemas.txt"].decode().splitlines():
        old = torch._C.parse_schema(line)
        new = getattr(torch.ops.fused_softmax, old.name.partition("::")[2]).default._schema
        assert fits(old, new), f"{new} breaks the programs that were exported with {old}"


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("(Tensor x, int dim, float gain=1.0) -> Tensor", True),
        ("(Tensor x, int dim, float gain) -> Tensor", False),
        ("(Tensor x, Tensor? bias, int dim) -> Tensor", False),
        ("(Tensor x, int axis) -> Tensor", False),
        ("(Tensor x, float dim) -> Tensor", False),
        ("(Tensor x, int dim) -> (Tensor, Tensor)", False),
    ],
)
def test_the_rule_refuses_every_other_change(new, expected):
    old = torch._C.parse_schema("f(Tensor x, int dim) -> Tensor")
    assert fits(old, torch._C.parse_schema(f"f{new}")) == expected
