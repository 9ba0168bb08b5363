"""The tuner's cases for softmax, log_softmax and their gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fused_softmax.reference import GRADIENT_FACTOR, PYTORCH, RESULT_FACTOR
from fused_softmax.rows.api import functional
from fused_softmax.rows.operations.descriptors import RowOperation
from fused_softmax.rows.operations.softmax import SOFTMAXES, Softmax
from fused_softmax.rows.plan.cuda import PREFERENCES, CudaBackend, case_name
from fused_softmax.rows.plan.problem import RowCall, contiguous_problem
from fused_softmax.rows.plan.tiling import UNFORCED, Forced
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.spec import Spec, dtype_name
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.case import Case, require_accurate

_ELEMENTS = 2**27  # several times the largest L2
_WIDTHS = [2**power for power in range(10, 19)]
_CHECKED_ROWS = 31  # at most, spread over the tensor: all would take long in float64


def cases(dtype: torch.dtype) -> Iterator[Case]:
    for is_backward in (False, True):
        for softmax in SOFTMAXES.values():
            yield from (RowCase(softmax, is_backward, dtype, cols) for cols in _WIDTHS)


def gpu_kernel(gpu: Gpu, operation: RowOperation, x: Tensor, forced: Forced = UNFORCED) -> CudaRows:
    """Returns the kernel for the rows of a meta matrix `x`, where every required operand is like it."""
    tensors = {operand.name: x for operand in operation.operands if not operand.optional}
    problem = contiguous_problem(RowCall(operation, dim=1, dtype=x.dtype, forced=forced), tensors)
    return CudaBackend(gpu).tiling(problem).kernel


@dataclass(frozen=True)
class RowCase(Case):
    softmax: Softmax
    is_backward: bool
    dtype: torch.dtype
    cols: int

    @property
    def operation(self) -> RowOperation:
        return self.softmax.backward if self.is_backward else self.softmax

    @property
    def name(self) -> str:
        return case_name(self.operation, dtype_name(self.dtype), self.cols)

    def candidates(self, gpu: Gpu) -> dict[str, Spec]:
        x = meta([_ELEMENTS // self.cols, self.cols], self.dtype)
        kernels: dict[str, Spec] = {}
        for name in PREFERENCES:
            kernel = gpu_kernel(gpu.preferring(self.name, name), self.operation, x)
            if kernel not in kernels.values():
                kernels[name] = kernel
        return kernels

    def checked_call(self, device: torch.device, tiny: bool) -> Callable[[], object]:
        rows = 2 if tiny else _ELEMENTS // self.cols
        x, grad = torch.randn(2, rows, self.cols, dtype=self.dtype, device=device)
        ours = self._call(getattr(functional, self.softmax.name), x, grad)

        some = slice(None, None, rows // _CHECKED_ROWS + 1)
        pytorchs = PYTORCH[self.softmax.name]
        (exact,) = self._call(pytorchs, x[some].double(), grad[some].double())()
        (plain,) = self._call(pytorchs, x[some], grad[some])()
        (result,) = ours()
        factor = GRADIENT_FACTOR if self.is_backward else RESULT_FACTOR
        require_accurate("the result", result[some], exact, plain, factor)
        return ours

    def _call(
        self, function: Callable[..., Tensor], x: Tensor, grad: Tensor
    ) -> Callable[[], tuple[Tensor, ...]]:
        """Returns a call that runs only the case's own pass of `function`."""
        if not self.is_backward:
            return lambda: (function(x, 1),)
        x = x.detach().requires_grad_()
        return partial(torch.autograd.grad, function(x, 1), x, grad, retain_graph=True)
