"""The kinds of descriptor. options.py has one descriptor for each of attention's options.

Everything between a public function and a kernel follows from it:

    api/arguments.py             validates the value
    ops.py                       declares it in the ops' schemas, which also puts it in the plan's key
    transforms.py                divides it under `vmap` and on DTensors
    kernels/variant.py           specialises the kernel for it
    kernels/common/signature.py  declares it as the kernel's parameter
"""

import math
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, ClassVar

import torch

from attention.effects import Effect


class Dimension(Enum):
    """What one axis of an optional tensor counts. The value is its name in error messages."""

    BATCH = "batch"
    BOUNDARIES = "batch + 1"
    SLOTS = "q's batch"  # 1 if q is packed
    TOKENS = "q's tokens"  # in a slot
    HEADS = "heads"
    KV_HEADS = "kv_heads"
    QUERIES = "queries"
    KEYS = "keys"
    ONE = "1"
    SEQUENCES = "sequences"  # in a KV cache: at least the batch, unless cache_batch_idx chooses among them
    PAGES = "pages"
    POSITIONS = "positions"
    PAIRS = "pairs"  # of a head's elements, which the rotary embedding turns together
    OTHER = "n"


@dataclass(frozen=True, eq=False)
class Descriptor:
    """What all options have. `name` is that of the group's field, and of the op's and kernel's parameter."""

    by_name: ClassVar[dict[str, "Descriptor"]] = {}

    name: str
    _: KW_ONLY
    default: Any = None  # means that the option is off
    effect: Effect | None = None  # while an option that has one is on, kernels are specialised for it
    public_name: str = ""  # in the public functions, if that is not `name`
    # Exported programs store the ops' calls, so a parameter can only be added at the end of a schema.
    # A new option takes a higher number than any other has.
    schema_version: int = 1

    def __post_init__(self) -> None:
        self.by_name[self.name] = self

    @property
    def argument(self) -> str:
        """The name that a user knows it by."""
        return self.public_name or self.name

    def is_on(self, value: Any) -> bool:
        return value is not None if self.default is None else value != self.default


@dataclass(frozen=True, eq=False, kw_only=True)
class OptionalTensor(Descriptor):
    """A tensor that a kernel has as a parameter whenever it is given."""

    axes: tuple[Dimension, ...]
    dtypes: tuple[torch.dtype, ...]
    broadcasts: bool = False  # any axis may be 1, and leading axes may be missing
    converted_to: torch.dtype | None = None  # so that one kernel serves all of `dtypes`


@dataclass(frozen=True, eq=False, kw_only=True)
class Number(Descriptor):
    """An int or a float, as its default is, that a kernel has as a run-time parameter.

    Without an `effect` every kernel has it, so that a new value compiles nothing.
    """

    least: float = -math.inf  # the range that a public function accepts
    greatest: float = math.inf

    @property
    def is_real(self) -> bool:
        return isinstance(self.default, float)


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting(Descriptor):
    """A value that is no kernel's parameter. Planners read it, or compile it into the kernel."""
