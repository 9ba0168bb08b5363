"""`patch_loss`, and the handle that undoes it."""

from torch import nn


class LossPatch:
    """The handle that `patch_loss` returns. It is also a context manager, which calls `remove` on exit.

    A model stays patched until every one of its handles has been removed.

    Members:
        remove

    Example:
        >>> import attention
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> patch = attention.patch_loss(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)))
        >>> patch.remove()
    """

    def __init__(self, model: nn.Module) -> None:
        from attention.api.model_loss.forward import ModelForward  # it imports PyTorch's compiler

        self._forward = ModelForward(model)

    def remove(self) -> None:
        """Removes this handle. Removing the last one restores the model's `forward`. It may be repeated."""
        self._forward.remove()

    def __enter__(self) -> "LossPatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch_loss(model: nn.Module) -> LossPatch:
    """Makes a transformers model that is given `labels` compute its own loss without holding its logits.

    The model's code runs unchanged, on a lazy tensor that records what is done to the logits, until its
    `cross_entropy` becomes `linear_cross_entropy`. So the loss keeps the model's scale, cap, bias, adapters,
    auxiliary losses and `num_items_in_batch`. `output.logits` is computed only when it is read. Calls without
    labels, such as those of `generate`, do not change. docs/losses.md has the details and the limits.

    Args:
        model: A transformers model with a language-model head, or a wrapper of one, such as PEFT's or DDP's.
            It may be wrapped, sharded or given adapters afterwards too.

    Returns:
        A `LossPatch`. Call its `remove()`, or use it in a `with` statement, to undo the patch.

    Raises:
        TypeError: `model` neither is nor holds a transformers model.
        NotImplementedError: The model takes no labels, or its head is no linear layer. A call with labels
            raises this too, and names the operation, if the model's loss needs the logits themselves.

    Example:
        >>> import torch
        >>> import attention
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)).eval()
        >>> tokens = torch.tensor([[464, 3290, 318, 922]])
        >>> own = model(tokens, labels=tokens).loss
        >>> patch = attention.patch_loss(model)
        >>> torch.allclose(model(tokens, labels=tokens).loss, own)
        True
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    for module in modules:  # the outermost comes first. A wrapper may pass attributes on, but not its class's
        if hasattr(type(module), "get_output_embeddings"):
            return LossPatch(module)
    raise TypeError(
        f"model is a {type(model).__name__}: pass a transformers model, or call linear_cross_entropy yourself"
    )
