"""The cases for softmax, log_softmax and their gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fused_softmax.reference import PYTORCH
from fused_softmax.rows.api import functional
from fused_softmax.rows.plan import cuda as tiling
from fused_softmax.rows.plan.planner import RowCall
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.spec import Spec, dtype_name
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.case import Case, require_accurate

_ELEMENTS = 2**27  # several times the largest L2


def cases(dtype: torch.dtype) -> Iterator[Case]:
    for op in ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward"):
        yield from (RowCase(op, dtype, 2**power) for power in range(10, 19))


@dataclass(frozen=True)
class RowCase(Case):
    op: str
    dtype: torch.dtype
    cols: int

    @property
    def name(self) -> str:
        return tiling.case_name(self.op, dtype_name(self.dtype), self.cols)

    def candidates(self, gpu: Gpu) -> dict[str, Spec]:
        x, names = meta([_ELEMENTS // self.cols, self.cols], self.dtype), dict[Spec, str]()
        tensors = {"x": x, "grad": x} if self.op.endswith("backward") else {"x": x}
        for name in tiling.PREFERENCES:
            call = RowCall(gpu.preferring(self.name, name), tensors, self.op, 1, self.dtype)
            assert call.geometry
            names.setdefault(call.tiling(call.geometry)[0].kernel, name)
        return {name: spec for spec, name in names.items()}

    def checked_call(self, device: torch.device, tiny: bool) -> Callable[[], object]:
        op = self.op.removesuffix("_backward")
        x, grad = torch.randn(
            2, 2 if tiny else _ELEMENTS // self.cols, self.cols, dtype=self.dtype, device=device
        )

        def call(
            function: Callable[..., Tensor], x: Tensor, grad: Tensor
        ) -> Callable[[], tuple[Tensor, ...]]:
            if op == self.op:
                return lambda: (function(x, 1),)
            x = x.detach().requires_grad_()
            return partial(torch.autograd.grad, function(x, 1), x, grad, retain_graph=True)

        ours, some = call(getattr(functional, op), x, grad), slice(None, None, len(x) // 31 + 1)
        exact, plain = (
            call(PYTORCH[op], x[some].to(to), grad[some].to(to))() for to in (torch.float64, x.dtype)
        )
        require_accurate("the result", ours()[0][some], exact[0], plain[0], 2 if op == self.op else 3)
        return ours
