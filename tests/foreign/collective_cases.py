"""Runs the kernels of collectives.cu."""

import functools
import struct
from pathlib import Path

import torch
from tilelang.env import CUTLASS_INCLUDE_DIR

from fused_softmax.emulator.driver import encode_tensor_map
from fused_softmax.runtime.launching.cuda.host import TensorMap
from tests.foreign.cuda_launch import compile_to_ptx, launch

_THREADS, _WARP = 64, 32
_VECTORS = {"int8": [1, 2, 4], "int16": [1, 2, 4], "float32": [2], "float64": [1, 2]}  # their elements
_FLOAT32 = 7  # CUtensorMapDataType


@functools.cache
def _ptx():
    return compile_to_ptx(Path(__file__).with_name("collectives.cu").read_text(), f"-I{CUTLASS_INCLUDE_DIR}")


def _run(machine, name, *arguments, **options):
    launch(machine, _ptx(), name, arguments, _THREADS, **options)


def _integers(*shape):
    return torch.randint(-1000, 1000, shape, dtype=torch.int32)


def access_widths(machine):
    for dtype, counts in _VECTORS.items():
        for count in counts:
            values = torch.randint(-100, 100, (_THREADS, count), dtype=getattr(torch, dtype))
            expected = values.flip(0) + 2
            _run(machine, f"reverse_{dtype}_{count}", values)
            assert torch.equal(values, expected), (dtype, count)

    vectors, sums = _integers(_THREADS, 4).float(), torch.zeros(_THREADS)
    _run(machine, "add_three_of_four", vectors, sums)
    assert torch.equal(sums, vectors[:, :3].sum(1).flip(0))

    narrow, wide = _integers(_THREADS), torch.zeros(2, _THREADS, dtype=torch.int64)
    _run(machine, "widen", narrow, wide, struct.pack("i", -5))
    assert torch.equal(wide[0], narrow.long()) and (wide[1] == -5).all()


def scan(machine):
    values = _integers(_THREADS)
    expected = values.cumsum(0).int()
    _run(machine, "scan", values)
    assert torch.equal(values, expected)


def votes_and_reductions(machine):
    values, facts = _integers(2, _WARP).abs(), _integers(2, _WARP, 5)
    values[1, 17] = -3
    _run(machine, "summarise", values, facts)
    expected = [(values < 0).any(1), (values >= 0).all(1), (values % 2).sum(1), values.sum(1), values.amax(1)]
    assert (facts == torch.stack(expected, 1)[:, None]).all()


def atomics(machine):
    values = _integers(_THREADS, 4).float()  # whose sums are exact in any order
    sums, wide_sum = torch.zeros(7), torch.zeros(1, dtype=torch.float64)
    tickets = torch.zeros(1 + _THREADS, dtype=torch.int32)
    _run(machine, "add_atomically", values, sums, wide_sum, tickets)
    assert [*sums.tolist(), wide_sum.item()] == 2 * values.sum(0).tolist()
    assert tickets[0] == _THREADS and sorted(tickets[1:].tolist()) == list(range(_THREADS))


def clusters(machine):
    values = _integers(2, 4, _THREADS)
    expected = values.roll(-1, 1)
    _run(machine, "rotate_blocks", values, blocks=8, cluster=4)
    assert torch.equal(values, expected)


def copies(machine):
    for name, words in (("reverse_by_bulk_copy", 1), ("reverse_by_async_copy", 4)):
        source, target = _integers(2, _THREADS, words)
        _run(machine, name, source, target)
        assert torch.equal(target, source.flip(0)), name


def tensor_copy(machine):
    """The box hangs over the tensor's end along three axes."""
    x, box = torch.randn(3, 5, 4, 40), torch.ones(2, 4, 4, 32)
    strides = tuple(4 * stride for stride in reversed(x.stride()))
    described = TensorMap(_FLOAT32, "x", x.shape[::-1], strides, box.shape[::-1], (1,) * 4, (0, 0, 0, 0))
    _run(machine, "copy_box", encode_tensor_map(described, x.data_ptr()), box, mapped=[x])
    assert torch.equal(box, torch.nn.functional.pad(x[1:, 2:, 1:, 16:], (0, 8, 0, 1, 0, 1)))


CASES = {
    case.__name__: case
    for case in (access_widths, scan, votes_and_reductions, atomics, clusters, copies, tensor_copy)
}
