"""The public function that draws tokens from logits."""

import torch
from torch import Tensor

from fused_softmax.checks import check_floats
from fused_softmax.rows import ops, transforms  # noqa: F401 (it registers the op's rules)
from fused_softmax.rows.api.checks import check_operand
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.sampling import CONTROLS, MAX_VOCABULARY, SAMPLE, UNIFORM
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws a token from the softmax of each row of logits, after a temperature and filters.

    The filters are those of Hugging Face transformers, in its order: `temperature`, `top_k`, `top_p`,
    `min_p`. One kernel applies them and draws, with no sort and no host sync. A token that is filtered, or
    whose logit is `-inf`, is never drawn. Tokens with equal logits are kept or dropped together. So `top_p`
    keeps all that tie with its last token, of which transformers keeps those that its sort happens to.

    Each option is a number, or a tensor on the device of `logits` that broadcasts to `logits.shape[:-1]`.

    Args:
        logits: (..., vocabulary), in float16, bfloat16, float32 or float64, with any strides. The vocabulary
            has from 1 to 2^24 tokens.
        temperature: Divides the logits. 0 takes the best token, and the first of several.
        top_k: Keeps the tokens whose logit is at least the `top_k`-th largest. None or 0 keeps all. A tensor
            is int32 or int64.
        top_p: Keeps a token if the more probable ones have less than this share of what `top_k` has left,
            and always the best. It is from 0 to 1. None or 1 keeps all.
        min_p: Keeps the tokens that are at least this many times as probable as the best. It is from 0 to 1.
            None or 0 keeps all.
        generator: Gives one random number per row. By default it is that of the device of `logits`.

    Returns:
        The tokens, as int64, with the shape `logits.shape[:-1]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A number is out of range, or a tensor has the wrong shape or device. On the CPU, also: a
            value in an option's tensor is out of range, or a row has a NaN or `+inf`, or only `-inf`. A GPU
            does not check those, and gives such a row the token 0, or for a bad option one of its tokens.

    Example:
        >>> import torch
        >>> from fused_softmax import sample
        >>> logits = torch.tensor([[1.0, 5.0, 3.0], [9.0, 2.0, 0.0]])
        >>> sample(logits, temperature=torch.tensor([0.0, 0.8]), top_p=0.9)
        tensor([1, 0])
    """
    _check_logits(logits)
    tensors = {X.name: logits, UNIFORM.name: _uniform_per_row(logits, generator)}
    numbers: list[float | None] = []
    for control, value in zip(CONTROLS, (temperature, top_k, top_p, min_p), strict=True):
        if isinstance(value, Tensor):
            tensors[control.per_row.name] = value
            numbers.append(None)
        else:
            numbers.append(value)
    return call(_sample, tensors, *numbers)


def _sample(*numbers: float | None, x: Tensor, uniform: Tensor, **per_row: Tensor) -> OpCall:
    """`numbers` has an entry for each of `CONTROLS`."""
    rows = x.shape[:-1]
    given = {UNIFORM.name: uniform}
    for control, number in zip(CONTROLS, numbers, strict=True):
        if number is not None:
            given[control.number.name] = control.number.checked(number)
        if control.per_row.name in per_row:
            values = per_row[control.per_row.name]
            check_operand(control.per_row, values, rows, x.device)
            given[control.per_row.name] = values if values.dim() == len(rows) else values.expand(rows)
    return ops.sample, ops.sample.arguments(SAMPLE, x, len(rows), torch.int64, given)


def _uniform_per_row(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    """These are drawn outside the op, so that tracers and CUDA graphs treat them as any random tensor."""
    rows = logits.shape[:-1]
    if generator is None:  # with that argument, even as None, PyTorch takes no symbolic sizes
        return torch.rand(rows, dtype=torch.float64, device=logits.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    if generator.device.type != logits.device.type:
        raise ValueError(f"generator is on {generator.device}: make one for {logits.device}, where logits is")
    return torch.rand(rows, dtype=torch.float64, device=logits.device, generator=generator)


def _check_logits(logits: Tensor) -> None:
    check_floats("logits", logits)
    if logits.dim() == 0 or not 1 <= logits.shape[-1] <= MAX_VOCABULARY:
        raise ValueError(
            f"logits is {tuple(logits.shape)}: give it a last dimension of 1 to {MAX_VOCABULARY} tokens"
        )
