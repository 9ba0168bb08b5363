"""The row operations in plain float64 PyTorch, and the measure of error that the library is held to."""

import torch

ROUNDING_UNITS = 4


def softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return torch.softmax(x.double(), dim)


def log_softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return torch.log_softmax(x.double(), dim)


def relative_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest difference over the largest exact value; infinite if a NaN or an infinity is misplaced."""
    actual, exact = actual.detach().cpu().double(), exact.detach().cpu().double()
    if actual.shape != exact.shape:
        raise ValueError(f"actual is {tuple(actual.shape)}, but exact is {tuple(exact.shape)}")
    same = (actual == exact) | (actual.isnan() & exact.isnan())
    if same.all():
        return 0.0
    difference = (actual - exact)[~same].abs().nan_to_num(nan=torch.inf, posinf=torch.inf).max()
    return float(difference / exact.nan_to_num(0, 0, 0).abs().max())


def allowed_error(plain: torch.Tensor, exact: torch.Tensor, factor: float = 2) -> float:
    """`factor` times the error of `plain`, PyTorch's result at the same dtype, or a few units of rounding."""
    error = relative_error(plain, exact)
    if error == torch.inf:
        raise ValueError("plain has misplaced NaNs or infinities, so it sets no bound")
    return max(factor * error, ROUNDING_UNITS * torch.finfo(plain.dtype).eps / 2)
