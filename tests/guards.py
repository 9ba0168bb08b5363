"""Tensors in awkward places, amid NaN: a stray read spoils the result, and a stray write is seen."""

import math

import torch

_BAND = 256  # bytes on each side of a result; a multiple of any alignment


class Guards:
    def __init__(self):
        self._watched = []

    def scattered(self, tensor, rng):
        """The same values at random strides and a random offset. Neither they nor the gaps may change."""
        order = list(range(tensor.dim()))
        if rng.random() < 0.3:
            rng.shuffle(order)
        strides, size, whole_vectors = [0] * tensor.dim(), 1, rng.random() < 0.5
        for axis in reversed(order):
            step = 2 if size == 1 and rng.random() < 0.1 else 1
            strides[axis] = size * step
            size = strides[axis] * tensor.shape[axis] + rng.choice([0, 0, 8 if whole_vectors else 3])
        offset = _BAND + (0 if whole_vectors else rng.randrange(8))
        memory = torch.full(((offset + size + _BAND) * tensor.element_size(),), 255, dtype=torch.uint8)
        memory = memory.to(tensor.device) // (255 if tensor.dtype == torch.bool else 1)
        view = memory.view(tensor.dtype).as_strided(tensor.shape, strides, offset).copy_(tensor)
        self._watched.append((memory, memory.clone()))
        return view

    def allocator(self, fill):
        """In place of `Tensor.new_empty` or `new_zeros`. All bits set is a NaN in every format."""

        def new(like, *sizes, size=None, dtype=None):
            shape = sizes[0] if size is None and len(sizes) == 1 else sizes if size is None else size
            shape, dtype = (shape,) if isinstance(shape, int) else tuple(shape), dtype or like.dtype
            count = math.prod(shape) * dtype.itemsize
            memory = torch.full((count + 2 * _BAND,), 255, dtype=torch.uint8, device=like.device)
            memory[_BAND : _BAND + count] = fill
            bands = () if like.is_meta else (memory[:_BAND], memory[_BAND + count :])
            self._watched += [(band, band.clone()) for band in bands]
            result = torch.empty(0, dtype=dtype, device=like.device)
            return result.set_(memory.untyped_storage(), _BAND // dtype.itemsize, shape)

        return new

    def check(self):
        assert self._watched and all(torch.equal(*pair) for pair in self._watched), "a guard band was written"
        self._watched.clear()
