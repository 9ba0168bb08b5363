"""Runs an op on DTensors, each rank on its own shards.

An op labels its tensors' dimensions with `Axes`. Sharding along a label costs no communication. A tensor
that is sharded along any other dimension is first gathered, as in PyTorch's ops.
"""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from torch import Tensor

from fused_softmax.axes import Axes, Label
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.shards import Distribution, from_shard, to_shard

Sizes = dict[Label, int]  # of one tensor's labelled dimensions
Sharding = list[Label | None]  # for each of the mesh's dimensions, the label that it shards, if any


class Combined(Enum):
    """In place of a result's `Axes`: how the ranks' results make up the whole one."""

    SUM = "sum"


def on_shards(
    op: Op,
    arguments: dict[str, Any],
    axes: Mapping[str, Axes],
    result_axes: Sequence[Axes | Combined],
    offsets: Mapping[Label, str] | None = None,
) -> Any:
    """Calls the op on this rank's shards, and returns DTensors for as many results as `result_axes` has.

    The op's first tensor has every label. A tensor that `axes` leaves out is replicated. `offsets` names,
    by label, the argument that takes the shard's first index along it.
    """
    tensors, mesh = _as_dtensors(op.tensors_in(arguments))
    sizes = {name: _sizes(x, axes.get(name, ())) for name, x in tensors.items()}
    whole_sizes = next(iter(sizes.values()))
    sharding = _choose_sharding(mesh, tensors, axes, sizes)

    shards = {}
    for name, x in tensors.items():
        # Along a label that it lacks or broadcasts, every rank needs all of the tensor.
        own = [label if label is not None and sizes[name].get(label, 1) != 1 else None for label in sharding]
        placements = _placements(axes.get(name, ()), own)
        if tuple(placements) != x.placements:
            if name in op.mutated:
                raise ValueError(f"{name} is written in place: place it as {placements}, not {x.placements}")
            x = x.redistribute(mesh, placements)
        shards[name] = to_shard(x, _with_partial_sums(placements, sharding))

    starts = {}
    for label, name in (offsets or {}).items():
        starts[name] = _first_index(mesh, sharding, label, whole_sizes[label])
    results = op(**op.with_tensors(arguments, shards) | starts)

    if isinstance(results, Tensor):
        return _distributed(results, result_axes[0], mesh, sharding, whole_sizes)
    pairs = zip(results, result_axes, strict=False)
    return tuple(_distributed(x, labels, mesh, sharding, whole_sizes) for x, labels in pairs)


def _as_dtensors(given: Mapping[str, Tensor]) -> tuple[dict[str, Any], Any]:
    """Returns the tensors as DTensors, and their mesh. As usual, a plain one is the same on every rank."""
    from torch.distributed.tensor import DTensor, Replicate  # here, because it takes a second

    mesh = next(x.device_mesh for x in given.values() if isinstance(x, DTensor))
    tensors = {}
    for name, x in given.items():
        if not isinstance(x, DTensor):
            x = from_shard(x, Distribution(mesh, [Replicate()] * mesh.ndim, x.shape, x.stride()))
        if x.device_mesh != mesh:
            raise ValueError(f"{name} is on {x.device_mesh}: distribute all tensors over {mesh}")
        tensors[name] = x
    return tensors, mesh


def _sizes(x: Tensor, labels: Axes) -> Sizes:
    return {label: size for label, size in zip(labels, x.shape, strict=False) if label is not None}


def _choose_sharding(
    mesh: Any, tensors: Mapping[str, Any], axes: Mapping[str, Axes], sizes: Mapping[str, Sizes]
) -> Sharding:
    """Each of the mesh's dimensions keeps the first label that a tensor is sharded on, and that suits all."""
    from torch.distributed.tensor import Shard

    sharding: Sharding = []
    for mesh_dim in range(mesh.ndim):
        chosen = None
        for name, x in tensors.items():
            placement = x.placements[mesh_dim]
            label = axes[name][placement.dim] if name in axes and type(placement) is Shard else None
            if label is not None and _shards_align(label, sizes, _ranks(mesh, [*sharding, label], label)):
                chosen = label
                break
        sharding.append(chosen)
    return sharding


def _ranks(mesh: Any, sharding: Sharding, label: Label) -> int:
    """Returns how many shards there are along a label."""
    return math.prod([mesh.size(mesh_dim) for mesh_dim, each in enumerate(sharding) if each == label])


def _shards_align(label: Label, sizes: Mapping[str, Sizes], ranks: int) -> bool:
    """Whether the tensors' shards belong together. Sizes differ where one broadcasts, and under GQA."""
    first, *others = (each.get(label, 1) for each in sizes.values())
    return first != 1 and all(size in (1, first) or size % ranks == 0 for size in others)


def _placements(labels: Axes, sharding: Sharding) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if label is None else Shard(labels.index(label)) for label in sharding]


def _with_partial_sums(placements: Sequence[Any], sharding: Sharding) -> list[Any]:
    """Where ranks divide the work but each holds the whole tensor, each computes one term of a sum."""
    from torch.distributed.tensor import Partial, Replicate

    return [
        Partial() if label is not None and isinstance(placement, Replicate) else placement
        for placement, label in zip(placements, sharding, strict=True)
    ]


def _distributed(x: Tensor, labels: Axes | Combined, mesh: Any, sharding: Sharding, whole: Sizes) -> Tensor:
    """Returns the DTensor of which the result `x` is this rank's part."""
    from torch.distributed.tensor import Replicate

    if isinstance(labels, Combined):
        placements = _with_partial_sums([Replicate()] * mesh.ndim, sharding)
        return from_shard(x, Distribution(mesh, placements, x.shape, x.stride()))
    shape = [
        whole[label] if label is not None and label in sharding else size
        for label, size in zip(labels, x.shape, strict=True)
    ]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    placements = _placements(labels, sharding)
    return from_shard(x, Distribution(mesh, placements, type(x.shape)(shape), strides))


def _first_index(mesh: Any, sharding: Sharding, label: Label, size: int) -> int:
    """Returns where this rank's shard starts along a label. Shards are cut as by `torch.chunk`."""
    start = 0
    for mesh_dim, each in enumerate(sharding):
        if each == label:
            chunk = -(-size // mesh.size(mesh_dim))
            before = min(chunk * mesh.get_local_rank(mesh_dim), size)
            start += before
            size = min(chunk, size - before)
    return start
