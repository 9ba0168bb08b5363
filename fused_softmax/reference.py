"""The row operations in plain PyTorch, and the measure of error that the library is held to."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The promised error, as a multiple of plain PyTorch's.
RESULT_FACTOR = 2
GRADIENT_FACTOR = 3
ROUNDING_UNITS = 4  # the floor under that bound
FLOAT32_MARGIN = 2**-20  # 16 units of rounding, which float32 adds to the bound in place of a floor


def _norm2(x: Tensor, dim: int, **options: Any) -> Tensor:
    return torch.linalg.vector_norm(x, dim=dim, **options)


# PyTorch's function of (x, dim) for each operation that `plan` knows, but for cross-entropy.
PYTORCH: dict[str, Callable[..., Tensor]] = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "logsumexp": torch.logsumexp,
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "sum": torch.sum,
    "mean": torch.mean,
    "prod": torch.prod,
    "var": torch.var,
    "std": torch.std,
    "argmax": torch.argmax,
    "argmin": torch.argmin,
    "max": torch.amax,
    "min": torch.amin,
    "norm2": _norm2,
}


def softmax(x: Tensor, dim: int = -1, **options: Any) -> Tensor:
    """Returns `fused_softmax.softmax` in float64."""
    return masked_softmax(x.double(), dim, log=False, **options)


def log_softmax(x: Tensor, dim: int = -1, **options: Any) -> Tensor:
    """Returns `fused_softmax.log_softmax` in float64."""
    return masked_softmax(x.double(), dim, log=True, **options)


def masked_softmax(
    x: Tensor,
    dim: int,
    log: bool,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Returns the softmax or log_softmax with the library's options, computed in the dtype of `x`."""
    function = torch.log_softmax if log else torch.softmax
    scores = x * scale
    if mask is None and bias is None and not causal:
        return function(scores, dim)
    if bias is not None:
        scores = scores + bias.to(x.dtype)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if causal:
        hidden = x.new_ones(x.shape[-2:], dtype=torch.bool).triu(x.shape[-1] - x.shape[-2] + 1)
        scores = scores.masked_fill(hidden, -torch.inf)
    empty = (scores == -torch.inf).all(dim, keepdim=True)
    return function(scores.masked_fill(empty, 0), dim).masked_fill(empty, -torch.inf if log else 0)


def capped(logits: Tensor, scale: float = 1.0, softcap: float = 0.0) -> Tensor:
    """Returns the logits scaled, and then capped if `softcap` is set."""
    scores = logits if scale == 1 else logits * scale
    return softcap * torch.tanh(scores / softcap) if softcap else scores


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    scale: float = 1.0,
    softcap: float = 0.0,
    z_loss: float = 0.0,
    **options: Any,
) -> Tensor:
    """Returns the loss, computed in the dtype of `logits`. `options` are those of PyTorch's function."""
    scores = capped(logits, scale, softcap)
    loss = F.cross_entropy(scores, target, weight, **options)
    if not z_loss:
        return loss
    counts = target != options.get("ignore_index", -100)
    squares = torch.where(counts, z_loss * scores.logsumexp(min(scores.dim() - 1, 1)) ** 2, 0)
    reduction = options.get("reduction", "mean")
    if reduction == "none":
        return loss + squares
    if reduction == "sum":
        return loss + squares.sum()
    total_weight = counts.sum() if weight is None else weight[target[counts]].sum()
    return loss + squares.sum() / total_weight


def token_log_probs(logits: Tensor, target: Tensor, **options: float) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probabilities and the rows' entropies. The logits must be finite."""
    log_probs = capped(logits, **options).log_softmax(-1)
    return log_probs.gather(-1, target[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(-1)


def kl_divergence(logits: Tensor, teacher_logits: Tensor, scale: float = 1.0) -> Tensor:
    """Returns each row's KL(teacher || model). The logits must be finite."""
    model = capped(logits, scale).log_softmax(-1)
    teacher = capped(teacher_logits, scale).log_softmax(-1)
    return F.kl_div(model, teacher, reduction="none", log_target=True).sum(-1)


def filtered_logits(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Tensor:
    """Returns the scores from whose softmax `sample` draws at a positive temperature, -inf if filtered."""
    scores = (logits - logits.amax(-1, keepdim=True)) / temperature
    if top_k:
        kth = logits.topk(min(top_k, logits.shape[-1])).values[..., -1:]
        scores = scores.masked_fill(logits < kth, -torch.inf)
    if top_p is not None and top_p < 1:
        descending = scores.sort(descending=True).values
        last = (descending.softmax(-1).cumsum(-1)[..., :-1] < top_p).sum(-1, keepdim=True)
        scores = scores.masked_fill(scores < descending.gather(-1, last), -torch.inf)
    if min_p:
        scores = scores.masked_fill(scores.exp() < min_p, -torch.inf)
    return scores


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """Returns the max difference over the max exact value, or inf if a NaN or an infinity is misplaced."""
    actual = actual.detach().cpu().double()
    exact = exact.detach().cpu().double()
    if actual.shape != exact.shape:
        raise ValueError(f"actual is {tuple(actual.shape)}, but exact is {tuple(exact.shape)}")
    same = (actual == exact) | (actual.isnan() & exact.isnan())
    if same.all():
        return 0.0
    difference = (actual - exact)[~same].abs().nan_to_num(nan=torch.inf, posinf=torch.inf).max()
    return float(difference / exact.nan_to_num(0, 0, 0).abs().max())


def allowed_error(plain: Tensor, exact: Tensor, factor: float = RESULT_FACTOR) -> float:
    """Returns `factor` times the error of `plain`, PyTorch's result at the same dtype, with a floor."""
    error = relative_error(plain, exact)
    if error == torch.inf:
        raise ValueError("plain has misplaced NaNs or infinities, so it sets no bound")
    return max(factor * error, ROUNDING_UNITS * torch.finfo(plain.dtype).eps / 2)


def promised_error(plain: Tensor, exact: Tensor, factor: float = RESULT_FACTOR) -> float:
    """Returns the bound that holds for every problem. In float32, PyTorch's error can be near 0 by luck."""
    allowed = allowed_error(plain, exact, factor)
    if plain.dtype != torch.float32:
        return allowed
    return factor * relative_error(plain, exact) + FLOAT32_MARGIN
