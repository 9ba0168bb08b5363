"""Drawing tokens from a batch of logits, beside the formula that sorts them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import PYTORCH, Entry, Setting, Workload, compiled
from fused_softmax import reference, sample

_FILTERS: dict[str, dict[str, Any]] = {
    "top-p": dict(top_p=0.9),
    "top-k": dict(top_k=50),
    "min-p": dict(min_p=0.05),
    "all filters": dict(temperature=0.8, top_k=50, top_p=0.9, min_p=0.05),
}
# The logits' standard deviation. Of 128k tokens, top-p keeps 60% of flat ones, and about 600 peaked ones.
_SPREADS = {"flat": 1.0, "peaked": 4.0}
_SEED = 0


def draws(setting: Setting) -> Iterator[Entry]:
    for shape in setting.sized([(32, 128256)], [(1, 128256), (32, 128256), (256, 128256)], [(2, 5000)]):
        for name, options in _FILTERS.items():
            for kind, spread in _SPREADS.items():
                build = partial(_workload, shape, spread, options, setting)
                yield Entry(f"sample, {name}, {kind}", " x ".join(map(str, shape)), build)


def _workload(shape: tuple[int, int], spread: float, options: dict[str, Any], setting: Setting) -> Workload:
    """Every side gets the same random numbers, so that their tokens can be compared.

    So the formula ends in a search of the cumulative sum, which is also faster than `torch.multinomial`.
    """
    generator = torch.Generator(setting.device).manual_seed(_SEED + 1)
    logits = (spread * torch.randn(shape, device=setting.device, generator=generator)).to(setting.dtype)

    def formula(logits: Tensor, uniform: Tensor) -> Tensor:
        cumulative = reference.filtered_logits(logits.float(), **options).softmax(-1).cumsum(-1)
        return torch.searchsorted(cumulative, uniform.float() * cumulative[:, -1:])[:, 0]

    def peer(function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        generator.manual_seed(_SEED)
        uniform = torch.rand(shape[0], 1, dtype=torch.float64, device=setting.device, generator=generator)
        return function(logits, uniform)

    def ours() -> Tensor:
        return sample(logits, **options, generator=generator.manual_seed(_SEED))

    peers: dict[str, Callable[[], Tensor]] = {
        PYTORCH: partial(peer, formula),
        "compiled": partial(peer, compiled(formula)),
    }
    return Workload(ours, peers, bytes=logits.nbytes, rounds=3)
