"""What the patch needs to know about each kernel that it replaces."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fused_softmax.runtime.pytorch.dispatch import is_kernel_readable
from fused_softmax.runtime.targets import has_kernels

Arguments = dict[str, Any]  # of one call, by their names in the op's schema, with the defaults filled in


class Replacement(NamedTuple):
    op: Any  # an overload in `torch.ops.aten`
    key: str  # the dispatch key: "CPU" or "CUDA"
    # Why a call stays PyTorch's, or None if it is ours. A call that PyTorch refuses must stay PyTorch's.
    why_not: Callable[[Arguments], str | None]
    run: Callable[[Arguments], Any]


def why_unreadable(tensors: Sequence[Tensor]) -> str | None:
    """Returns why no kernel of ours can read these tensors, or None if one can."""
    if not all(is_kernel_readable(x) and x.numel() > 0 for x in tensors):
        return "a tensor is empty, or of a subclass"
    device = tensors[0].device
    if any(x.device != device for x in tensors):
        return "the tensors are on different devices"
    if not has_kernels(device):
        return f"{device} is not an NVIDIA GPU of sm_80 or later"
    return None
