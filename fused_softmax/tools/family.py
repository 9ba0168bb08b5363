"""A family of kernels for `python -m fused_softmax check`: one small call, beside its formula."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax.reference import GRADIENT_FACTOR, RESULT_FACTOR
from fused_softmax.tools.case import require_accurate


class Call(NamedTuple):
    """A public function and its formula in plain PyTorch, which both take `inputs` by name.

    The inputs are on the CPU. The formula computes in the dtype of its floating-point inputs.
    """

    function: Callable[..., Tensor]
    formula: Callable[..., Tensor]
    inputs: dict[str, Tensor]
    differentiated: tuple[str, ...] = ()  # the inputs whose gradients are checked too


@dataclass(frozen=True)
class Family:
    name: str
    make_call: Callable[[], Call]  # picklable, because it runs in another process

    def launch(self) -> None:
        """Makes the call on CPU tensors, and ignores its results."""
        call = self.make_call()
        _results(call.function, call.inputs, call.differentiated)

    def check(self, device: torch.device) -> None:
        """Raises if a result on `device` misses the promised accuracy. The formula runs on the CPU."""
        torch.manual_seed(0)
        function, formula, inputs, differentiated = self.make_call()
        widened = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        exact = _results(formula, widened, differentiated)
        plain = _results(formula, inputs, differentiated)
        copies = {name: x.to(device, copy=True) for name, x in inputs.items()}  # a call may append to a cache
        ours = _results(function, copies, differentiated)

        require_accurate("the result", ours[0], exact[0], plain[0], RESULT_FACTOR)
        for index, name in enumerate(differentiated, start=1):
            require_accurate(
                f"the gradient of {name}", ours[index], exact[index], plain[index], GRADIENT_FACTOR
            )


def _results(
    function: Callable[..., Tensor], inputs: dict[str, Tensor], differentiated: tuple[str, ...]
) -> list[Tensor]:
    """Returns the function's result, and then the gradients."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in differentiated}
    result = function(**inputs | leaves)
    if not leaves:
        return [result]
    # The same values in every dtype: bfloat16 and float16 both hold these exactly.
    grad = torch.randint(-64, 65, result.shape, generator=torch.Generator().manual_seed(1)) / 64
    return [result, *torch.autograd.grad(result, list(leaves.values()), grad.to(result))]
