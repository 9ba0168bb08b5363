"""Logits as a formula of the hidden states, in the one form that `linear_cross_entropy` computes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Linear(NamedTuple):
    """The arguments of `F.linear`, in the dtype of its product."""

    features: Tensor  # (..., features)
    weight: Tensor  # (classes, features)
    bias: Tensor | None  # (classes,)

    def times(self, factor: float | Tensor) -> "Linear":
        """Returns the layer whose result is `factor` times this one's. A tensor is a scalar."""
        bias = None if self.bias is None else self.bias * factor
        return Linear(self.features * factor, self.weight, bias)

    def times_per_class(self, factors: Tensor) -> "Linear":
        dtype = self.weight.dtype
        bias = None if self.bias is None else (self.bias * factors).to(dtype)
        return Linear(self.features, (self.weight * factors[:, None]).to(dtype), bias)

    def plus_per_class(self, addends: Tensor) -> "Linear":
        bias = addends if self.bias is None else self.bias + addends
        return self._replace(bias=bias.to(self.weight.dtype))

    def plus(self, other: "Linear") -> "Linear":
        """Returns the sum of two layers, which is one layer on the features of both.

        Its dtype is that of the one with more features, so that a float32 adapter leaves a model's 16 bits.
        """
        dtype = max(self.weight, other.weight, key=lambda weight: weight.shape[1]).dtype
        features = torch.cat([self.features.to(dtype), other.features.to(dtype)], -1)
        weight = torch.cat([self.weight.to(dtype), other.weight.to(dtype)], -1)
        total = Linear(features, weight, None)
        for bias in (self.bias, other.bias):
            if bias is not None:
                total = total.plus_per_class(bias)
        return total

    def detached(self) -> "Linear":
        bias = None if self.bias is None else self.bias.detach()
        return Linear(self.features.detach(), self.weight.detach(), bias)

    @property
    def requires_grad(self) -> bool:
        return any(each is not None and each.requires_grad for each in self)


@dataclass(frozen=True)
class Epilogue:
    """What follows the product `x`: `scale * x`, or with an amplitude `amplitude * tanh(scale * x)`."""

    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    amplitude: float | None = None

    def times(self, factor: float) -> "Epilogue":
        if self.amplitude is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, amplitude=self.amplitude * factor)

    def scale_and_softcap(self) -> tuple[float, float]:
        """Returns the same function as the losses' options, which mean `cap * tanh(scale * x / cap)`."""
        if self.amplitude is None:
            return self.scale, 0.0
        return self.scale * self.amplitude, abs(self.amplitude)


@dataclass(frozen=True, eq=False)
class Formula:
    """Logits, (..., classes), that are an epilogue of a linear layer."""

    linear: Linear
    epilogue: Epilogue

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.linear.features.shape[:-1], len(self.linear.weight)))

    def with_features(self, features: Tensor) -> "Formula":
        return replace(self, linear=self.linear._replace(features=features))

    def converted(self, dtype: torch.dtype, device: torch.device | None = None) -> "Formula":
        epilogue = replace(self.epilogue, dtype=dtype, device=device or self.epilogue.device)
        return replace(self, epilogue=epilogue)

    def as_linear(self) -> Linear | None:
        """Returns the logits as a linear layer alone, or None if they are capped."""
        if self.epilogue.amplitude is not None:
            return None
        return self.linear if self.epilogue.scale == 1 else self.linear.times(self.epilogue.scale)

    def without_autocast(self) -> torch.autocast:
        """Returns the context for the product, whose dtype was settled when the head ran."""
        return torch.autocast(self.linear.features.device.type, enabled=False)

    def values(self) -> Tensor:
        """Computes the logits."""
        with self.without_autocast():
            logits = F.linear(*self.linear).to(self.epilogue.dtype)
        if self.epilogue.scale != 1:
            logits = logits * self.epilogue.scale
        if self.epilogue.amplitude is not None:
            logits = logits.tanh() * self.epilogue.amplitude
        return logits.to(self.epilogue.device)
