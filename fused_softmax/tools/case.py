"""What the tuner needs to know about one entry of a tuning table."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from fused_softmax.reference import promised_error, relative_error
from fused_softmax.runtime.spec import Spec
from fused_softmax.runtime.targets import Gpu


class Case(ABC):
    """A kind of call for which the planner has several kernels, and a tuning table may name the fastest."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The case's key in a tuning table, as the planner looks it up."""

    @abstractmethod
    def candidates(self, gpu: Gpu) -> dict[str, Spec]:
        """The kernels to try, by name. The first is the default."""

    @abstractmethod
    def checked_call(self, device: torch.device, tiny: bool) -> Callable[[], object]:
        """A call of a public function, to be timed. Raises if its results are wrong."""


def require_accurate(name: str, ours: Tensor, exact: Tensor, plain: Tensor, factor: int) -> None:
    """Raises unless the error against float64's `exact` is within `factor` times PyTorch's, in `plain`."""
    error = relative_error(ours, exact)
    allowed = promised_error(plain, exact, factor)
    if not error <= allowed:  # so a NaN fails
        raise ArithmeticError(f"{name} is wrong: its error is {error:.3g}, over {allowed:.3g}")
