"""What an op asks of a planner beyond its `Problem`: inference, a derivative, or a selection of keys.

The ops' schemas spell some of this as strings, which exported programs store. They are parsed here.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor

from attention import options
from attention.descriptors import Descriptor
from attention.problem import SLOPES, Problem, batch_size, learnable_tensors, problem_of, resolved


class Record(Enum):
    """What the backward kernel writes for each score. A value is the descriptor of the kernel's parameter."""

    DMASK = options.DMASK  # the gradient of `attn_mask`
    PROBABILITIES = options.PROBABILITIES  # P, negative where dropout has dropped it


@dataclass(frozen=True)
class Append:
    """New tokens for the KV cache. With `cos` and `sin`, they and the queries get the rotary embedding."""

    new_k: Tensor
    new_v: Tensor
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    rotary_seqlens: Tensor | None  # each sequence's first rotary position, if that is not `cache_seqlens`


# As `num_splits`: a few queries are decoded, unsplit, if they have many keys. Exported programs hold it.
DECODE_MANY_KEYS = -1


@dataclass(frozen=True)
class Inference:
    """A forward pass that no backward pass follows."""

    problem: Problem
    num_splits: int  # of split-KV, or `DECODE_MANY_KEYS`; 0 leaves it to the planner
    append: Append | None


@dataclass(frozen=True)
class Differentiation:
    """A call that gives gradients, or their tangents."""

    problem: Problem
    dout: Tensor
    record: Record | None
    learned: tuple[int, ...]  # the numbers of the learnable tensors that get a gradient

    @property
    def recorded_shape(self) -> tuple[int, ...]:
        """The shape of the result that `record` asks for. With no record, that result is empty."""
        q, lengths, attn_mask = self.problem.q, self.problem.lengths, self.problem.mask.attn_mask
        if self.record is Record.PROBABILITIES:
            return batch_size(q, lengths), q.shape[2], lengths.max_seqlen_q, lengths.max_seqlen_k
        if self.record is Record.DMASK and attn_mask is not None:
            return tuple(attn_mask.shape)
        return (0,)

    @property
    def learned_size(self) -> int:
        """The number of elements in all the learned tensors, whose gradients are one flat result."""
        learnable = learnable_tensors(self.problem.score)
        return sum(learnable[number].numel() for number in self.learned)


@dataclass(frozen=True)
class Backward(Differentiation):
    """A backward pass: the forward's problem and results, and the gradients of its out and LSE."""

    out: Tensor
    lse: Tensor
    shift: Tensor
    normaliser: Tensor
    dlse: Tensor | None
    has_all_keys: bool  # False if the LSE is over more keys than the problem has, as in ring attention

    @property
    def has_delta(self) -> bool:
        """Whether the queries' delta needs a tensor: to bring in `dlse`, or for the sink's gradient."""
        return self.dlse is not None or self.problem.score.has_sink


@dataclass(frozen=True)
class Tangents:
    """The tangents of a problem's tensors, by the names of the kernels' parameters."""

    heads: dict[str, Tensor]  # of q, k and v
    optional: dict[str, Tensor]
    learned: tuple[int, ...]  # the numbers of the learnable tensors that are in `learned_tangent`


@dataclass(frozen=True)
class Jvp:
    """A forward pass that also gives the tangents of out and the LSE."""

    problem: Problem
    tangents: Tangents


@dataclass(frozen=True)
class Hvp(Differentiation):
    """The tangent of a backward pass whose dout stays fixed."""

    tangents: Tangents


@dataclass(frozen=True)
class Weighing:
    """A call for the weights or their statistics. The problem's v is k, and its q may be chosen queries."""

    problem: Problem
    query_positions: Tensor | None  # of the chosen queries
    all_queries: int | None  # how many they were chosen from

    @property
    def weights_shape(self) -> tuple[int, int, int, int]:
        q, lengths = self.problem.q, resolved(self.problem).lengths
        return batch_size(q, lengths), q.shape[2], lengths.max_seqlen_q, lengths.max_seqlen_k


def weighing_of(arguments: Mapping[str, Any]) -> Weighing:
    """Groups the arguments of an op for the weights. An optional tensor may be left out."""
    all_positions = arguments.get("all_positions")
    all_queries = None if all_positions is None else all_positions.shape[0]
    return Weighing(problem_of(arguments), arguments.get("query_positions"), all_queries)


@dataclass(frozen=True)
class KeySelection:
    """A call of `select_keys`. The problem has the indexer's q and k, their lengths and the causal mask."""

    problem: Problem  # its v is k
    count: int
    scale: float
    has_key_scales: bool

    @property
    def scalars(self) -> dict[str, float]:
        """The scoring kernel's arguments, but for its grid."""
        sign = math.copysign(1, self.scale) if self.scale else 0.0
        return {"left": self.problem.mask.left, "right": self.problem.mask.right, "sign": sign}


def key_selection_of(arguments: Mapping[str, Any]) -> KeySelection:
    """Groups the arguments of the op `select_keys`. An optional tensor may be left out."""
    lengths = {name: arguments[name] for name in options.Lengths._fields if name in arguments}
    mask = options.Mask(right=0) if arguments["causal"] else options.Mask()
    problem = Problem(arguments["q"], arguments["k"], arguments["k"], options.Lengths(**lengths), mask)
    has_key_scales = arguments.get("key_scales") is not None
    return KeySelection(problem, arguments["count"], arguments["scale"], has_key_scales)


def inference_of(arguments: Mapping[str, Any]) -> Inference:
    """Groups the arguments of an inference op. An optional tensor may be left out."""
    append = None
    if "new_k" in arguments:
        append = Append(
            new_k=arguments["new_k"],
            new_v=arguments["new_v"],
            cos=arguments.get("cos"),
            sin=arguments.get("sin"),
            interleaved=arguments["interleaved"],
            rotary_seqlens=arguments.get("rotary_seqlens"),
        )
    return Inference(problem_of(arguments), arguments["num_splits"], append)


def backward_of(arguments: Mapping[str, Any]) -> Backward:
    """Groups the arguments of the backward op. An optional tensor may be left out."""
    return Backward(
        problem=problem_of(arguments),
        out=arguments["out"],
        lse=arguments["lse"],
        shift=arguments["shift"],
        normaliser=arguments["normaliser"],
        dout=arguments["dout"],
        dlse=arguments.get("dlse"),
        record=_record_of(arguments["record"]),
        learned=learned_of(arguments["learned"], len(arguments["captured"])),
        has_all_keys=arguments["has_all_keys"],
    )


def jvp_of(arguments: Mapping[str, Any]) -> Jvp:
    """Groups the arguments of the JVP's op. An optional tensor may be left out."""
    names = [tangent.name for tangent in options.OPTIONAL_TANGENTS]
    tangents = Tangents(
        heads={name: arguments[name] for name in options.HEAD_TANGENTS},
        optional={name: arguments[name] for name in names if arguments.get(name) is not None},
        learned=learned_of(arguments["learned"], len(arguments["captured"])),
    )
    return Jvp(problem_of(arguments), tangents)


def hvp_of(arguments: Mapping[str, Any]) -> Hvp:
    """Groups the arguments of the HVP's op. The learned tensors both have a tangent and get a result."""
    jvp = jvp_of(arguments)
    return Hvp(
        jvp.problem, arguments["dout"], _record_of(arguments["record"]), jvp.tangents.learned, jvp.tangents
    )


def learned_of(flags: str, captured: int) -> tuple[int, ...]:
    """Parses a schema's `learned`: a "1" or a "0" per captured tensor, then a "1" for ALiBi's slopes."""
    numbers = tuple(number for number in range(captured) if flags[number] == "1")
    return (SLOPES, *numbers) if len(flags) > captured else numbers


def _record_of(name: str) -> Record | None:
    """Parses a schema's `record`: the name of a `Record`'s tensor, or ""."""
    return Record(Descriptor.by_name[name]) if name else None
