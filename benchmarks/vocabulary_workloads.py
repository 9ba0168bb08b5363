"""A language model's losses over its vocabulary: from hidden states, and from logits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import peers
from benchmarks.workload import PYTORCH, Entry, Setting, Workload, compiled, gradient
from fused_softmax import kl_divergence, linear_cross_entropy, reference, token_log_probs


def losses(setting: Setting) -> Iterator[Entry]:
    shapes = setting.sized([(256, 128256)], [(8192, 128256), (16384, 50257)], [(2, 5000)])
    for shape in shapes:
        for name in ("token_log_probs with entropy", "kl_divergence"):
            for suffix in ("", " and backward"):
                build = partial(of_logits, name, bool(suffix), shape, setting)
                yield Entry(name + suffix, " x ".join(map(str, shape)), build)
    sizes = setting.sized(
        [(2048, 576, 49152), (1024, 2048, 32000), (3072, 2048, 32000)],
        [(8192, 2048, 128256), (8192, 4096, 128256)],
        [(4, 8, 300)],
    )
    if setting.on_gpu and setting.dtype == torch.float32:
        return
    for size in sizes:
        for variant in ["", ", frozen weight", ", half ignored"] if size == sizes[0] else [""]:
            name = "{} tokens x {} features x {} classes".format(*size)
            yield Entry(
                f"linear_cross_entropy and backward{variant}", name, partial(linear, size, variant, setting)
            )


def of_logits(name: str, backward: bool, shape: tuple[int, int], setting: Setting) -> Workload:
    """PyTorch's side computes in float32 from half logits, as trainers do."""
    x = setting.randn(*shape)
    ours: Callable[[Tensor], Tensor]
    pytorch: Callable[[Tensor], Tensor]
    if name == "kl_divergence":
        teacher = setting.randn(*shape)
        moved = 2 * x.nbytes
        ours = partial(kl_divergence, teacher_logits=teacher)
        pytorch = lambda x: reference.kl_divergence(x.float(), teacher.float())  # noqa: E731
    else:
        target = torch.randint(shape[1], shape[:1], device=x.device)
        moved = x.nbytes
        ours = lambda x: torch.sub(*token_log_probs(x, target, return_entropy=True))  # noqa: E731
        pytorch = lambda x: torch.sub(*reference.token_log_probs(x.float(), target))  # noqa: E731
    sides = {"ours": ours, PYTORCH: pytorch, "compiled": compiled(pytorch)}
    if backward:
        dout = torch.randn(shape[0], device=x.device)
        moved = 2 * moved + x.nbytes
        sides = {peer: partial(gradient, function, dout) for peer, function in sides.items()}
    calls: dict[str, Any] = {peer: partial(function, x) for peer, function in sides.items()}
    return Workload(calls.pop("ours"), calls, bytes=moved)


def linear(size: tuple[int, int, int], variant: str, setting: Setting) -> Workload:
    tokens, features, classes = size
    x = setting.randn(tokens, features)
    weight = setting.randn(classes, features) * features**-0.5
    target = torch.randint(classes, (tokens,), device=x.device)
    if "ignored" in variant:
        target[: tokens // 2] = -100

    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), target)

    def chunked(*tensors: Tensor) -> Tensor:
        return F.linear_cross_entropy(*tensors, options=torch.nn.LinearCrossEntropyOptions())

    def side(function: Callable[..., Tensor]) -> Callable[[], Tensor]:
        if "frozen" in variant:
            return partial(gradient, lambda x: function(x, weight, target), x.new_ones(()), x)
        return partial(gradient, lambda x, weight: function(x, weight, target), x.new_ones(()), x, weight)

    others: dict[str, peers.Function] = {PYTORCH: plain}
    if setting.on_gpu or (features < 1024 and not variant):  # on the CPU, it can take ten times as long
        others["F.linear_cross_entropy"] = chunked
    if setting.on_gpu:
        others |= {"compiled": compiled(plain), "Liger": peers.liger_linear_cross_entropy()}
    flops = (4 if "frozen" in variant else 6) * int((target >= 0).sum()) * weight.numel()
    return Workload(
        side(linear_cross_entropy), {name: side(f) for name, f in others.items()}, flops=flops, rounds=3
    )
