"""Causal attention's weights and statistics, beside their formulas in PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attention import attention_statistics, attention_weights, flash_attn_func
from benchmarks.workload import PYTORCH, Call, Entry, Setting, Workload, gradient

_DIM = 64
_CHOSEN = 32
_ROUNDS = 5


def looks(setting: Setting) -> Iterator[Entry]:
    heads, tokens = setting.sized(cpu=(4, 4096), gpu=(16, 8192), tiny=(1, 80))
    builders = {
        "weights": _weights,
        "weights and their gradients": _with_gradients,
        f"weights of {_CHOSEN} queries": _chosen,
        "statistics": _statistics,
        "forward with the max score": _max_score,
    }
    for name, builder in builders.items():
        yield Entry(
            name, f"{heads} x {tokens}", partial(_workload, builder, (1, tokens, heads, _DIM), setting)
        )


def _workload(
    builder: Callable[[Tensor, Tensor], Workload], shape: tuple[int, ...], setting: Setting
) -> Workload:
    return builder(setting.randn(*shape), setting.randn(*shape))


def _compared(ours: Callable[..., Tensor], formula: Callable[..., Tensor], q: Tensor, k: Tensor) -> Workload:
    """The count of FLOPs is that of q . k on the causal half."""
    return Workload(
        partial(ours, q, k),
        {PYTORCH: partial(formula, q, k)},
        exact=lambda: formula(q.float(), k.float()),
        flops=q.numel() * k.shape[1],
        rounds=_ROUNDS,
        reports_memory=True,
    )


def _scores(q: Tensor, k: Tensor, rows: slice = slice(None)) -> Tensor:
    """The causal scores, with the fewest passes that eager PyTorch allows."""
    positions = torch.arange(q.shape[1], device=q.device)
    scores = (q[:, rows] * _DIM**-0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    return scores.masked_fill_(positions > positions[rows, None], -torch.inf)


def _formula(q: Tensor, k: Tensor, rows: slice = slice(None)) -> Tensor:
    return _scores(q, k, rows).softmax(-1)


def _weights(q: Tensor, k: Tensor) -> Workload:
    return _compared(partial(attention_weights, causal=True), _formula, q, k)


def _with_gradients(q: Tensor, k: Tensor) -> Workload:
    _, tokens, heads, _ = q.shape
    dweights = torch.randn(1, heads, tokens, tokens, dtype=q.dtype, device=q.device)

    def differentiated(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda q, k: gradient(function, dweights.to(q.dtype), q, k)

    workload = _compared(
        differentiated(partial(attention_weights, causal=True)), differentiated(_formula), q, k
    )
    return replace(workload, flops=3 * workload.flops)


def _chosen(q: Tensor, k: Tensor) -> Workload:
    rows = slice(-_CHOSEN, None)
    workload = _compared(
        partial(attention_weights, causal=True, queries=rows), partial(_formula, rows=rows), q, k
    )
    return replace(workload, flops=2 * _CHOSEN * k.numel())


def _statistics(q: Tensor, k: Tensor) -> Workload:
    def formula(q: Tensor, k: Tensor) -> Tensor:
        """One softmax gives the LSE too, from the largest weight."""
        scores = _scores(q, k)
        weights = scores.softmax(-1)
        max_score = scores.amax(-1)
        lse = max_score - weights.amax(-1).log()
        entropy = lse - (weights * scores.nan_to_num_(neginf=0)).sum(-1)
        return torch.cat([max_score, lse, entropy, weights.sum(2)], -1)

    return _compared(lambda q, k: torch.cat(attention_statistics(q, k, causal=True), -1), formula, q, k)


def _max_score(q: Tensor, k: Tensor) -> Workload:
    """PyTorch's side finds the max alone. The yardstick is our forward without it."""
    workload = _compared(
        lambda q, k: flash_attn_func(q, k, k, causal=True, return_max_score=True)[1],
        lambda q, k: _scores(q, k).amax(-1),
        q,
        k,
    )
    yardsticks: dict[str, Call] = {"ours without it": partial(flash_attn_func, q, k, k, causal=True)}
    return replace(workload, flops=2 * workload.flops, yardsticks=yardsticks)
