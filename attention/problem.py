"""One attention call, after validation, and what follows from it on any back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention.descriptors import Descriptor, OptionalTensor
from attention.effects import ADDRESSING, BACKWARD_EFFECTS, SPARSE_BACKWARD_EFFECTS, Effect
from attention.options import ALIBI_SLOPES, UNBOUNDED, Descales, Dropout, Lengths, Mask, Score, Shard

MAX_HEAD_DIM = 576  # that of latent attention
MAX_VALUE_DIM = 512
# Of `select_keys`: twice and four times what any known indexer has. They size the kernels' buffers.
MAX_INDEXER_DIM = 256
MAX_INDEXER_HEADS = 256
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
EMPTY, PARTIAL, FULL = range(3)  # the kinds of block in a block mask. Only in a partial one is mask_mod asked
LARGEST_TILE = 128  # with a block mask, each side of a tile divides this
CELL_QUERIES, CELL_KEYS = 64, 32  # the blocks into which a survey of the masks divides the scores
# The *learnable* tensors are those whose gradients a kernel sums element by element. The captured ones have
# their numbers from 0 on, and ALiBi's slopes this one.
SLOPES = -1

_SMALLEST_FOLDED_SCALE = 1e-30  # the exponential needs it positive, and not flushed to zero
# These neither read a score's value nor add to it, so the scale may come after them.
_INDEPENDENT_OF_SCALE = ADDRESSING | {
    Effect.GATHER,
    Effect.BAND,
    Effect.BLOCK_SPARSITY,
    Effect.MASK_MOD,
    Effect.DROPOUT,
    Effect.SINK,
    Effect.VALUE_DESCALE,
}


class Problem(NamedTuple):
    """An attention call's tensors and options.

    q, k and v are (slots, rows, heads, dim). A slot holds one sequence, all the packed ones, or a page.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Lengths = Lengths()
    mask: Mask = Mask()
    score: Score = Score()
    dropout: Dropout = Dropout()
    deterministic: bool = False
    descales: Descales = Descales()
    shard: Shard = Shard()


# The fields of a `Problem` that are groups of options, in the order of the ops' schemas.
GROUPS: dict[str, Any] = dict(
    mask=Mask, score=Score, dropout=Dropout, lengths=Lengths, descales=Descales, shard=Shard
)
# The descriptor of each of their fields. A field that has none fails here, at import.
OPTIONS = [Descriptor.by_name[name] for group in GROUPS.values() for name in group._fields]
OPTIONAL_TENSORS = [option for option in OPTIONS if isinstance(option, OptionalTensor)]
_GROUP_OF = {name: group_name for group_name, group in GROUPS.items() for name in group._fields}
_OPTIONS_WITH_EFFECTS = [(_GROUP_OF[x.name], x) for x in OPTIONS if x.effect is not None]


def value_of(problem: Problem, option: Descriptor) -> Any:
    return getattr(getattr(problem, _GROUP_OF[option.name]), option.name)


def arguments_of(problem: Problem) -> dict[str, Any]:
    """Returns the problem as an op's arguments. A schema cannot have groups."""
    arguments = problem._asdict()
    for name in GROUPS:
        arguments.update(arguments.pop(name)._asdict())
    return arguments


def problem_of(arguments: Mapping[str, Any]) -> Problem:
    """The inverse of `arguments_of`. An option that is left out is off, and without v, k takes its place."""
    groups = {}
    for group_name, group in GROUPS.items():
        groups[group_name] = group._make(map(arguments.get, group._fields, group._field_defaults.values()))
    deterministic = arguments["deterministic"]
    v = arguments.get("v", arguments["k"])
    return Problem(arguments["q"], arguments["k"], v, deterministic=deterministic, **groups)


def active_options(problem: Problem) -> list[tuple[Descriptor, Any]]:
    """Returns the options that are on and specialise a kernel, each with its value."""
    active = []
    for group_name, option in _OPTIONS_WITH_EFFECTS:
        value = getattr(getattr(problem, group_name), option.name)  # `value_of`, which would double the time
        if value is not None and option.is_on(value):
            active.append((option, value))
    return active


def has_only(problem: Problem, effects: frozenset[Effect]) -> bool:
    """Whether a kernel that implements `effects` can serve all of the problem's options."""
    return all(option.effect in effects for option, _ in active_options(problem))


def resolved(problem: Problem) -> Problem:
    """Fills in what follows from the shapes. An op's scalars leave that out, as a tracer would keep them."""
    mask = problem.mask
    queries = problem.q.shape[1]
    if mask.top_left and mask.right != UNBOUNDED:
        mask = mask._replace(right=mask.right + queries - problem.k.shape[1], top_left=False)
    if mask.attention_chunk:  # planners size their work by the window that holds any query's chunk
        reach = mask.attention_chunk - 1
        mask = mask._replace(left=min(mask.left, reach), right=min(mask.right, reach))

    lengths = problem.lengths
    capacity = key_capacity(problem.k, lengths.block_table)
    if lengths.cu_seqlens_q is None:
        lengths = lengths._replace(max_seqlen_q=queries, max_seqlen_k=capacity)
    if lengths.max_seqlen_q == UNBOUNDED:
        lengths = lengths._replace(max_seqlen_q=longest_possible(queries, mask.attn_mask, -2))
    if lengths.max_seqlen_k == UNBOUNDED:
        lengths = lengths._replace(max_seqlen_k=longest_possible(capacity, mask.attn_mask, -1))
    return problem._replace(mask=mask, lengths=lengths)


def longest_possible(total: int, attn_mask: Tensor | None, axis: int) -> int:
    """Bounds a packed sequence's length: by that axis of the mask, or else by the `total` of all tokens."""
    if isinstance(attn_mask, Tensor) and attn_mask.dim() >= -axis and attn_mask.shape[axis] != 1:
        return attn_mask.shape[axis]
    return total


def batch_size(q: Tensor, lengths: Lengths) -> int:
    return q.shape[0] if lengths.cu_seqlens_q is None else lengths.cu_seqlens_q.shape[0] - 1


def key_capacity(k: Tensor, block_table: Tensor | None) -> int:
    """The max number of keys that one sequence can have."""
    return k.shape[1] if block_table is None else k.shape[1] * block_table.shape[1]


def max_named_keys(problem: Problem, indices: Tensor) -> int:
    """The max number of keys that a query of sparse attention can have."""
    capacity = key_capacity(problem.k, problem.lengths.block_table)
    return torch.sym_min(indices.shape[3] * problem.mask.block_size, capacity)


def scales_first(problem: Problem) -> bool:
    """Whether the kernel must scale each score. Otherwise it folds the scale into the exponential."""
    for option, value in active_options(problem):
        is_boolean_mask = option.effect == Effect.MASK_TENSOR and value.dtype == torch.bool
        if option.effect not in _INDEPENDENT_OF_SCALE and not is_boolean_mask:
            return True
    return not problem.score.scale > _SMALLEST_FOLDED_SCALE


def has_backward(problem: Problem) -> bool:
    """Whether there is a backward kernel for the problem. There is none for keys that are in a cache."""
    are_queries_packed = problem.lengths.cu_seqlens_q is not None
    are_keys_packed = problem.lengths.cu_seqlens_k is not None
    if are_queries_packed != are_keys_packed or problem.k.dtype in FLOAT8:
        return False
    return has_only(problem, BACKWARD_EFFECTS if problem.mask.indices is None else SPARSE_BACKWARD_EFFECTS)


def shift_scale(problem: Problem) -> float:
    """Returns the factor that turns a kernel's `shift` into the row's max score."""
    return 1.0 if scales_first(problem) else problem.score.scale


def with_bias(mask: Tensor, bias: Tensor) -> Tensor:
    """Returns one additive mask that does the work of both."""
    return mask + bias if mask.is_floating_point() else torch.where(mask, bias, -torch.inf)


def first_visible_key(mask: Mask, diagonal: int) -> int:
    """Returns where the band of a query with that diagonal starts, as a kernel's `Band` has it."""
    first = diagonal - mask.left
    if mask.attention_chunk:
        return max(first, diagonal - diagonal % mask.attention_chunk)
    return first


def is_banded(mask: Mask) -> bool:
    """Whether attention is causal, or has a window."""
    return mask.left != UNBOUNDED or mask.right != UNBOUNDED


def captured_name(index: int) -> str:
    """Returns the name under which an op, a plan and a kernel know one of the mods' captured tensors."""
    return f"captured{index}"


def learnable_name(number: int) -> str:
    return ALIBI_SLOPES.name if number == SLOPES else captured_name(number)


def learnable_tensors(score: Score) -> dict[int, Tensor]:
    """Returns the learnable tensors by number, in the order in which their gradients lie end to end."""
    slopes = {} if score.alibi_slopes is None else {SLOPES: score.alibi_slopes}
    return slopes | dict(enumerate(score.captured))
