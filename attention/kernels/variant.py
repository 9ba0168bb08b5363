"""What an attention kernel computes, on any back end, and the arguments that its options give it."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from attention.descriptors import Descriptor, Number, OptionalTensor
from attention.effects import ADDRESSING, Effect, Effects
from attention.options import (
    ATTN_MASK,
    BLOCK_LISTS,
    BLOCKS,
    DCAPTURED,
    INDICES,
    KEY_LISTS,
    MASK_MOD,
    SCORE_MOD,
    TILE_KINDS,
)
from attention.problem import FLOAT8, OPTIONS, Problem, active_options, scales_first, value_of
from fused_softmax.runtime.spec import Tensors, dtype_name

DROPOUT_LEVELS = 2**24  # the resolution of dropout_p

TensorTypes = tuple[tuple[str, str], ...]  # the name and the dtype of each tensor

_NUMBERS = [option for option in OPTIONS if isinstance(option, Number)]

# The effects that cost nothing for each score: they work on addresses, on whole tiles or in the epilogue.
_FREE = ADDRESSING | {Effect.GATHER, Effect.BAND, Effect.SINK, Effect.VALUE_DESCALE, Effect.MAX_SCORE}
# With only these, a score's gradient is P * (dP - delta).
_LINEAR = _FREE | {
    Effect.BLOCK_SPARSITY,
    Effect.SCORE_DESCALE,
    Effect.BIAS,
    Effect.MASK_TENSOR,
    Effect.MASK_MOD,
}
# These compute a score from registers, with no load or store of its own unless a mod captures a tensor.
_IN_REGISTERS = _FREE | {
    Effect.BLOCK_SPARSITY,
    Effect.SCORE_DESCALE,
    Effect.SOFTCAP,
    Effect.SCORE_MOD,
    Effect.BIAS,
    Effect.MASK_MOD,
    Effect.DROPOUT,
}


@dataclass(frozen=True)
class Variant:
    """The options that a kernel is specialised for. Their values are given at run time."""

    dtype: str
    optional: TensorTypes = ()  # the optional tensors that are given
    numbers: tuple[str, ...] = ()  # the names of the numbers that have an effect and are on
    scales_first: bool = False  # the scale is applied to the scores, rather than for free inside exp
    score_mod: str = ""
    mask_mod: str = ""
    captured: tuple[tuple[str, int], ...] = ()  # the dtype and the rank of each tensor that the mods read
    learned: tuple[int, ...] = ()  # the numbers of the learnable tensors with a gradient or a tangent
    float8: str = ""  # the dtype of k and v, if they have 8 bits
    latent: bool = False  # v is the first columns of k, and is not loaded again

    @classmethod
    def of(
        cls,
        problem: Problem,
        *,
        recorded: OptionalTensor | None = None,
        learned: tuple[int, ...] = (),
        latent: bool = False,
        has_tile_kinds: bool = False,
    ) -> "Variant":
        """For a forward, decode or backward kernel. The last may also write the tensor `recorded`."""
        optional = list(tensor_types(optional_tensors(problem)))
        if recorded is not None:
            optional.append(_made_by_plan(recorded))
        if has_tile_kinds:
            optional.append(_made_by_plan(TILE_KINDS))
        elif problem.mask.blocks is not None:
            optional.append(_made_by_plan(BLOCK_LISTS))
        if problem.mask.indices is not None:
            optional.append(_made_by_plan(KEY_LISTS))
        if learned:
            optional.append(_made_by_plan(DCAPTURED))
        return cls(
            dtype=dtype_name(problem.q.dtype),
            optional=tuple(optional),
            numbers=tuple(option.name for option, _ in active_options(problem) if isinstance(option, Number)),
            scales_first=scales_first(problem),
            score_mod=problem.score.score_mod,
            mask_mod=problem.mask.mask_mod,
            captured=tuple((dtype_name(x.dtype), x.dim()) for x in problem.score.captured),
            learned=learned,
            float8=dtype_name(problem.k.dtype) if problem.k.dtype in FLOAT8 else "",
            latent=latent,
        )

    @property
    def options(self) -> tuple[Descriptor, ...]:
        """The descriptors of the options that are on."""
        names = [name for name, _ in self.optional] + list(self.numbers)
        if self.score_mod:
            names.append(SCORE_MOD.name)
        if self.mask_mod:
            names.append(MASK_MOD.name)
        return tuple(Descriptor.by_name[name] for name in names)

    @property
    def tensors(self) -> list[OptionalTensor]:
        return [option for option in self.options if isinstance(option, OptionalTensor)]

    def has(self, option: Descriptor) -> bool:
        return option in self.options

    def has_effect(self, effect: Effect) -> bool:
        return any(option.effect == effect for option in self.options)

    def has_only(self, effects: Effects) -> bool:
        return all(option.effect in effects for option in self.options)

    def check_implemented(self, kernel: str, effects: Effects) -> None:
        """Raises if an option is on that `kernel`, which implements `effects`, would ignore."""
        for option in self.options:
            if option.effect not in effects:
                raise NotImplementedError(f"{kernel} does not implement {option.argument}: leave it out")

    def dtype_of(self, tensor: OptionalTensor) -> str:
        return dict(self.optional)[tensor.name]

    @property
    def number_parameters(self) -> list[Number]:
        """The numbers that the kernel takes: those that have no effect, and those that are on."""
        return [number for number in _NUMBERS if number.effect is None or number.name in self.numbers]

    @property
    def is_sparse(self) -> bool:
        """Whether each query's keys are found through `key_lists`."""
        return self.has(KEY_LISTS)

    @property
    def has_mods(self) -> bool:
        return bool(self.score_mod or self.mask_mod)

    @property
    def has_bare_scores(self) -> bool:
        """Whether nothing but the folded scale and the band touches a score."""
        return not self.scales_first and self.has_only(_FREE)

    @property
    def is_register_heavy(self) -> bool:
        """Whether the work on a score takes so many registers that a wide head's tiles must be smaller."""
        if self.captured or not self.has_only(_IN_REGISTERS):
            return True
        return self.has_effect(Effect.DROPOUT) and self.scales_first

    @property
    def unrolls_scores(self) -> bool:
        """Whether a Hopper kernel can work on all of a tile's scores at once, rather than chunk by chunk."""
        if not self.is_register_heavy:
            return True
        # By itself attn_mask takes few registers: see gpu/mask_entries.py.
        others = [option for option in self.options if option is not ATTN_MASK]
        return all(option.effect in _FREE | {Effect.SCORE_DESCALE} for option in others)

    @property
    def grad_needs_scores(self) -> bool:
        """Whether a score's gradient takes more than its probability, dP and delta."""
        return not self.has_only(_LINEAR)

    @property
    def writes_per_score(self) -> bool:
        return self.has_effect(Effect.RECORD)

    @property
    def is_ragged(self) -> bool:
        """Whether a sequence's keys can end before their tensor does, with anything at all after them."""
        return any(map(self.has_effect, (Effect.KEY_LENGTHS, Effect.CACHE, Effect.GATHER)))


def optional_tensors(problem: Problem) -> Tensors:
    """Returns the problem's optional tensors that a kernel reads. `blocks` and `indices` become lists."""
    return {
        option.name: value
        for option, value in active_options(problem)
        if isinstance(option, OptionalTensor) and option not in (BLOCKS, INDICES)
    }


def kernel_scalars(problem: Problem, variant: Variant) -> dict[str, int | float]:
    """Returns the scalar arguments that the problem's options give to a kernel of that variant."""
    scalars = {number.name: value_of(problem, number) for number in variant.number_parameters}
    dropout_p = problem.dropout.dropout_p
    scalars["dropout_threshold"] = round(dropout_p * DROPOUT_LEVELS)
    scalars["dropout_scale"] = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
    return scalars


def tensor_types(tensors: Mapping[str, Tensor]) -> TensorTypes:
    return tuple((name, dtype_name(tensor.dtype)) for name, tensor in tensors.items())


def _made_by_plan(tensor: OptionalTensor) -> tuple[str, str]:
    (dtype,) = tensor.dtypes
    return tensor.name, dtype_name(dtype)
