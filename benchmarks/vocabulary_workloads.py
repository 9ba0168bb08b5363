"""A language model's losses over its vocabulary: from hidden states, and from logits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import peers
from benchmarks.workload import PYTORCH, Entry, Setting, Workload, compiled, gradient
from fused_softmax import cross_entropy, kl_divergence, linear_cross_entropy, reference, token_log_probs


def losses(setting: Setting) -> Iterator[Entry]:
    shapes = setting.sized([(256, 128256)], [(8192, 128256), (16384, 50257)], [(2, 5000)])
    for shape in shapes:
        for name in ("token_log_probs with entropy", "kl_divergence"):
            for suffix in ("", " and backward"):
                build = partial(of_logits, name, bool(suffix), shape, setting)
                yield Entry(name + suffix, " x ".join(map(str, shape)), build)
        yield Entry(
            "cross_entropy with predictions", " x ".join(map(str, shape)), partial(predicted, shape, setting)
        )
    sizes = setting.sized(
        [(2048, 576, 49152), (1024, 2048, 32000), (3072, 2048, 32000)],
        [(8192, 2048, 128256), (8192, 4096, 128256)],
        [(4, 8, 300)],
    )
    if setting.on_gpu and setting.dtype == torch.float32:
        return
    for size in sizes:
        name = "{} tokens x {} features x {} classes".format(*size)
        for variant in (
            ["", ", frozen weight", ", half ignored", ", with accuracy"] if size == sizes[0] else [""]
        ):
            yield Entry(
                f"linear_cross_entropy and backward{variant}", name, partial(linear, size, variant, setting)
            )
        for reduction in ("mean", "none") if size == sizes[0] else ():
            build = partial(distillation, size, reduction, setting)
            yield Entry(f"kl_divergence of hidden states and backward, reduction {reduction}", name, build)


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


def predicted(shape: tuple[int, int], setting: Setting) -> Workload:
    x = setting.randn(*shape)
    target = torch.randint(shape[1], shape[:1], device=x.device)

    def ours() -> Tensor:
        return cross_entropy(x, target, return_predictions=True)[1]

    def pytorch(x: Tensor) -> tuple[Tensor, Tensor]:
        return F.cross_entropy(x, target), x.argmax(1)

    sides = {PYTORCH: pytorch, "compiled": compiled(pytorch)}
    calls: dict[str, Any] = {peer: lambda f=f: f(x)[1] for peer, f in sides.items()}
    return Workload(ours, calls, bytes=x.nbytes)


def distillation(size: tuple[int, int, int], reduction: str, setting: Setting) -> Workload:
    """The teacher is frozen and twice as wide. PyTorch's side computes in float32 from half logits."""
    tokens, features, classes = size
    x, teacher = (setting.randn(tokens, width) for width in (features, 2 * features))
    weight, teacher_weight = (
        setting.randn(classes, width) * width**-0.5 for width in (features, 2 * features)
    )

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return kl_divergence(
            x, teacher, linear_weight=weight, teacher_linear_weight=teacher_weight, reduction=reduction
        ).mean()

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return reference.kl_divergence(
            F.linear(x, weight).float(), F.linear(teacher, teacher_weight).float()
        ).mean()

    others: dict[str, peers.Function] = {PYTORCH: plain}
    if setting.on_gpu:
        others["compiled"] = compiled(plain)
    dout = torch.ones((), device=x.device)
    flops = tokens * (6 * weight.numel() + 2 * teacher_weight.numel())
    return Workload(
        partial(gradient, ours, dout, x, weight),
        {name: partial(gradient, f, dout, x, weight) for name, f in others.items()},
        flops=flops,
        rounds=3,
        reports_memory=True,
    )


def linear(size: tuple[int, int, int], variant: str, setting: Setting) -> Workload:
    tokens, features, classes = size
    x = setting.randn(tokens, features)
    weight = setting.randn(classes, features) * features**-0.5
    target = torch.randint(classes, (tokens,), device=x.device)
    if "ignored" in variant:
        target[: tokens // 2] = -100

    def ours(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        if "accuracy" not in variant:
            return linear_cross_entropy(x, weight, target)
        loss, predictions = linear_cross_entropy(x, weight, target, return_predictions=True)
        return loss + (predictions == target).mean(dtype=loss.dtype)

    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        logits = F.linear(x, weight)
        loss = F.cross_entropy(logits, target)
        return loss + (logits.argmax(1) == target).mean(dtype=loss.dtype) if "accuracy" in variant else loss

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
        side(ours), {name: side(f) for name, f in others.items()}, flops=flops, rounds=3, reports_memory=True
    )
