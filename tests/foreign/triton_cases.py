"""Matmul, softmax and attention in Triton, whose code generator picks every instruction and layout."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton.tools.tensor_descriptor import TensorDescriptor

from attention import reference
from tests.foreign.triton_launch import launch
from tests.support import NAN, assert_accurate

_SWIZZLE_MODES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes of a line


@triton.jit
def _matmul(a, b, c, rows, columns, depth, a_row, a_step, b_step, b_column, TILE: tl.constexpr):
    row = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    column = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, TILE):
        k = start + tl.arange(0, TILE)
        left = tl.load(a + row * a_row + k[None, :] * a_step, (row < rows) & (k[None, :] < depth), 0.0)
        right = tl.load(
            b + k[:, None] * b_step + column * b_column, (k[:, None] < depth) & (column < columns), 0.0
        )
        total = tl.dot(left, right, total, input_precision="tf32x3")
    tl.store(c + row * columns + column, total, (row < rows) & (column < columns))


@triton.jit
def _tma_matmul(a, b, c, depth, TILE: tl.constexpr, TRANSPOSED: tl.constexpr):
    """With TRANSPOSED, `a` holds the transpose of A. Otherwise `b` holds that of B."""
    row, column = tl.program_id(0) * 64, tl.program_id(1) * TILE
    total = tl.zeros((64, TILE), tl.float32)
    for k in range(0, depth, TILE):
        if TRANSPOSED:
            total = tl.dot(a.load([k, row]).T, b.load([k, column]), total)
        else:
            total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def _split_matmul(a, b, c, depth, b_step, b_column, SIDE: tl.constexpr):
    """Each block adds its 16 of the depth to C. The operands are too small for the widest `ldmatrix`."""
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    k = tl.program_id(0) * 16 + tl.arange(0, 16)
    left = tl.load(a + row * depth + k[None, :])
    right = tl.load(b + k[:, None] * b_step + column * b_column)
    tl.atomic_add(c + row * SIDE + column, tl.dot(left, right), sem="relaxed")


@triton.jit
def _softmax(x, out, width, TILE: tl.constexpr):
    column = tl.arange(0, TILE)
    place = tl.program_id(0) * width + column
    scores = tl.load(x + place, column < width, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    tl.store(out + place, weights / tl.sum(weights), column < width)


@triton.jit
def _rows(x, first, length, DIM: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        return x.load([first, 0])
    else:
        row = first + tl.arange(0, 64)[:, None]
        return tl.load(x + row * DIM + tl.arange(0, DIM)[None, :], row < length, 0.0)


@triton.jit
def _attention(q, k, v, out, length, scale, DIM: tl.constexpr, TMA: tl.constexpr):
    """Causal, for one head. With TMA, q, k and v are tensor descriptors, and otherwise pointers."""
    first = tl.program_id(0) * 64
    query = first + tl.arange(0, 64)[:, None]
    queries = _rows(q, first, length, DIM, TMA)
    largest = tl.full((64, 1), -float("inf"), tl.float32)
    total = tl.zeros((64, 1), tl.float32)
    result = tl.zeros((64, DIM), tl.float32)
    for start in range(0, tl.minimum(first + 64, length), 64):
        scores = tl.dot(queries, _rows(k, start, length, DIM, TMA).T) * scale
        scores = tl.where(start + tl.arange(0, 64)[None, :] <= query, scores, -float("inf"))
        larger = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - larger), tl.exp(largest - larger)
        total = total * rescale + tl.sum(weights, 1, keep_dims=True)
        values = _rows(v, start, length, DIM, TMA)
        result = tl.dot(weights.to(values.dtype), values, result * rescale)
        largest = larger
    tl.store(out + query * DIM + tl.arange(0, DIM)[None, :], result / total, query < length)


def matmul(machine, capability, dtype, transposed):
    """Through `cp.async`, whose source size fills the ragged edges with zeros."""
    if capability == 90 and Version(triton.__version__) < Version("3.7.1"):
        pytest.skip("this Triton has no proxy fence between cp.async and wgmma, and the emulator says so")
    rows, columns, depth = 80, 112, 176
    a, b = torch.randn(rows, depth, dtype=dtype), torch.randn(columns, depth, dtype=dtype).T
    if transposed:
        a, b = a.T.contiguous().T, b.contiguous()
    c = torch.full((rows, columns), NAN, dtype=dtype)
    launch(machine, capability, _matmul, (2, 2), a, b, c, rows, columns, depth, *a.stride(), *b.stride(), 32)
    assert_accurate(c, a.double() @ b.double(), a @ b)


def tma_matmul(machine, dtype, line_bytes, transposed):
    """TMA writes each operand with a swizzle, and `wgmma` reads it with its own description of that."""
    rows, columns, depth, tile = 72, 88, 168, line_bytes // dtype.itemsize
    a, b = torch.randn(rows, depth, dtype=dtype), torch.randn(depth, columns, dtype=dtype)
    c = torch.full((rows, columns), NAN, dtype=dtype)
    if transposed:
        operands = _described(a.T, tile, 64), _described(b, tile, tile)
    else:
        operands = _described(a, 64, tile), _described(b.T, tile, tile)
    grid = (2, triton.cdiv(columns, tile))
    compiled = launch(
        machine, 90, _tma_matmul, grid, *operands, _described(c, 64, tile), depth, tile, transposed
    )
    assert compiled.metadata.tensordesc_meta[1]["swizzle"] == _SWIZZLE_MODES[line_bytes]
    assert "wgmma.mma_async" in compiled.asm["ptx"]
    assert_accurate(c, a.double() @ b.double(), a @ b)


def split_matmul(machine, capability, side, transposed):
    a, b = torch.randn(side, 64, dtype=torch.float16), torch.randn(side, 64, dtype=torch.float16).T
    if transposed:
        b = b.contiguous()
    c = torch.zeros(side, side)
    launch(machine, capability, _split_matmul, (4,), a, b, c, 64, *b.stride(), side)
    assert_accurate(c, a.double() @ b.double(), a.float() @ b.float())


def softmax(machine, capability, dtype, width):
    x = 4 * torch.randn(5, width, dtype=dtype)
    out = torch.full_like(x, NAN)
    launch(machine, capability, _softmax, (len(x),), x, out, width, triton.next_power_of_2(width))
    assert_accurate(out, x.double().softmax(-1), x.softmax(-1))


def attention(machine, capability, dtype, dim):
    length = 150
    q, k, v = torch.randn(3, 1, length, 1, dim, dtype=dtype)
    out = torch.full_like(q, NAN)
    has_tma = capability >= 90
    qkv = [_described(x[0, :, 0], 64, dim) if has_tma else x for x in (q, k, v)]
    grid = (triton.cdiv(length, 64),)
    launch(machine, capability, _attention, grid, *qkv, out, length, dim**-0.5, dim, has_tma)
    exact, plain = (reference.attention(q, k, v, causal=True, dtype=to)[0] for to in (torch.float64, dtype))
    assert_accurate(out, exact, plain)


def _described(tensor, *box):
    return TensorDescriptor.from_tensor(tensor.contiguous(), list(box))


def _cases():
    for capability in (80, 90):
        on = dict(capability=capability)
        for name, dtype, dim in (("float16", torch.float16, 64), ("bfloat16", torch.bfloat16, 128)):
            yield f"sm_{capability}-matmul-{name}", partial(matmul, **on, dtype=dtype, transposed=False)
            yield (
                f"sm_{capability}-matmul-transposed-{name}",
                partial(matmul, **on, dtype=dtype, transposed=True),
            )
            yield f"sm_{capability}-attention-{name}", partial(attention, **on, dtype=dtype, dim=dim)
        yield f"sm_{capability}-softmax-float32", partial(softmax, **on, dtype=torch.float32, width=781)
        yield f"sm_{capability}-softmax-bfloat16", partial(softmax, **on, dtype=torch.bfloat16, width=4000)
        for side, transposed in ((16, False), (16, True), (32, False)):
            split = partial(split_matmul, **on, side=side, transposed=transposed)
            yield f"sm_{capability}-split-matmul{side}{'-transposed' if transposed else ''}", split
    yield "sm_80-matmul-float32", partial(matmul, capability=80, dtype=torch.float32, transposed=False)
    for line in _SWIZZLE_MODES:
        swizzled = partial(tma_matmul, line_bytes=line)
        yield f"sm_90-tma-swizzle{line}", partial(swizzled, dtype=torch.float16, transposed=False)
        yield f"sm_90-tma-swizzle{line}-transposed", partial(swizzled, dtype=torch.bfloat16, transposed=True)


CASES = dict(_cases())
