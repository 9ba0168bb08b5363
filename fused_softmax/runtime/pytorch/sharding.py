"""Runs an op on DTensors, each rank on its own shards.

An op names its tensors' dimensions by letters, as `einsum` does, with "." for one that it needs whole.
Sharding along a letter costs no communication. Any other is first gathered, as in PyTorch's ops.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fused_softmax.runtime.pytorch.op import Op


def on_shards(
    op: Op,
    arguments: dict[str, Any],
    axes: Mapping[str, str],
    result_axes: Sequence[str | None],
    offsets: Mapping[str, str] | None = None,
) -> Any:
    """A tensor that `axes` leaves out is replicated, and a result with None is a sum over the shards.

    The op's first tensor has every letter. `offsets` names the argument that takes a shard's first index.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    given = op.tensors_in(arguments)
    mesh = next(x.device_mesh for x in given.values() if isinstance(x, DTensor))
    tensors, sizes = {}, {}
    for name, x in given.items():
        # As elsewhere in a parallel model, a plain tensor is the same on every rank.
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        if x.device_mesh != mesh:
            raise ValueError(f"{name} is on {x.device_mesh}: distribute all tensors over {mesh}")
        tensors[name], sizes[name] = x, dict(zip(axes.get(name, ""), x.shape, strict=False))
    whole = next(iter(sizes.values()))

    letters: list[str] = []  # what each of the mesh's dimensions shards
    for axis in range(mesh.ndim):
        sharded = [(name, x.placements[axis]) for name, x in tensors.items() if name in axes]
        wanted = [axes[name][placement.dim] for name, placement in sharded if type(placement) is Shard]
        usable = [x for x in wanted if x != "." and _aligns(x, sizes, _ranks(mesh, [*letters, x], x))]
        letters.append(usable[0] if usable else "")

    local = {}
    for name, x in tensors.items():
        own = [bool(letter) and sizes[name].get(letter, 1) != 1 for letter in letters]
        placements = [
            Shard(axes[name].index(letter)) if has else Replicate()
            for letter, has in zip(letters, own, strict=True)
        ]
        if tuple(placements) != x.placements:
            if name in op.mutated:
                raise ValueError(f"{name} is written in place: place it as {placements}, not {x.placements}")
            x = x.redistribute(mesh, placements)
        grads = [Partial() if letters[i] and not own[i] else placements[i] for i in range(mesh.ndim)]
        local[name] = x.to_local(grad_placements=grads)
    starts = {name: _start(mesh, letters, letter, whole[letter]) for letter, name in (offsets or {}).items()}
    results = op(**op.with_tensors(arguments, local) | starts)

    def distributed(x: Tensor, labels: str | None) -> Tensor:
        if labels is None:
            return DTensor.from_local(x, mesh, [Partial() if letter else Replicate() for letter in letters])
        placements = [Shard(labels.index(letter)) if letter else Replicate() for letter in letters]
        shape = [whole[label] if label in letters else n for label, n in zip(labels, x.shape, strict=True)]
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(x, mesh, placements, shape=type(x.shape)(shape), stride=strides)

    if isinstance(results, Tensor):
        return distributed(results, result_axes[0])
    return tuple(distributed(x, labels) for x, labels in zip(results, result_axes, strict=False))


def _ranks(mesh: Any, letters: list[str], letter: str) -> int:
    return math.prod([mesh.size(axis) for axis, each in enumerate(letters) if each == letter])


def _aligns(letter: str, sizes: dict[str, dict[str, int]], ranks: int) -> bool:
    """Whether the tensors' shards belong together. Sizes differ where one broadcasts, and under GQA."""
    first, *others = (each.get(letter, 1) for each in sizes.values())
    return first != 1 and all(size in (1, first) or size % ranks == 0 for size in others)


def _start(mesh: Any, letters: list[str], letter: str, size: int) -> int:
    start = 0
    for axis, each in enumerate(letters):
        if each == letter:
            chunk = -(-size // mesh.size(axis))
            before = min(chunk * mesh.get_local_rank(axis), size)
            start, size = start + before, min(chunk, size - before)
    return start
