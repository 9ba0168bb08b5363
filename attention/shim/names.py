"""Which of flash-attn's modules and distributions the patch provides, and what replaces the others.

Python runs this file as it starts, so it imports only the standard library.
"""

from typing import NamedTuple


class Release(NamedTuple):
    """A distribution that the patch stands in for."""

    major: int
    name: str
    version: str
    packages: tuple[str, ...]  # its top-level modules


RELEASES = (
    Release(2, "flash-attn", "2.8.3", ("flash_attn",)),
    Release(3, "flash-attn-3", "3.0.0", ("flash_attn_3", "flash_attn_interface")),
)
ONLY_VARIABLE = "FUSED_SOFTMAX_FLASH_ATTN_ONLY"  # brings `python -m attention run --only` to child processes

# flash-attn 4 installs this one module into flash-attn 2's package. It stays the real one.
VERSION_4 = "flash_attn.cute"

# Each module, with the files of this package whose `__all__` it holds.
SOURCES: dict[str, tuple[str, ...]] = {
    "flash_attn": ("version2",),
    "flash_attn.bert_padding": ("padding",),
    "flash_attn.flash_attn_interface": ("version2", "passes2"),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("rotary", "rotary_layer"),
    "flash_attn.losses": (),
    "flash_attn.losses.cross_entropy": ("loss",),
    "flash_attn.modules": (),
    "flash_attn.modules.mha": ("version2", "rotary_layer", "inner_attention", "mha"),
    "flash_attn.ops": (),
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.cross_entropy": ("loss",),
    "flash_attn.ops.triton.rotary": ("rotary",),
    "flash_attn.utils": (),
    "flash_attn.utils.generation": ("generation",),
    "flash_attn_3": (),
    "flash_attn_3.flash_attn_interface": ("version3", "passes3"),
    "flash_attn_interface": ("version3", "passes3"),
}

# What to use in place of a missing name. The first entry whose key is part of the full name applies.
_REPLACEMENTS = {
    VERSION_4: "install flash-attn-4, or use flash_attn.flash_attn_func",
    "unpadded": "that is flash-attn 1's name: write varlen for unpadded",
    "flash_attn.flash_attention": "that is flash-attn 1's module: use flash_attn.modules.mha",
    "flash_attn_triton": "use attention.flash_attn_func, whose attn_mask takes a bias",
    "blocksparse": "use attention.flex_attention with a block mask",
    "_norm": "use torch.nn.LayerNorm or torch.nn.RMSNorm",
    "fused_dense": "use torch.nn.Linear",
    "activations": "use torch.nn.functional's gelu and silu",
    "modules.mlp": "use torch.nn.Linear and an activation",
    "modules.block": "use torch.nn's layers around flash_attn.modules.mha.MHA",
    "embed": "use torch.nn.Embedding, or torch.nn.Conv2d for patches",
    "ParallelMHA": "use MHA, with torch.distributed.tensor.parallel",
    "flash_attn.models": 'use transformers, with attn_implementation="flash_attention_2"',
    "utils.benchmark": "use torch.utils.benchmark",
    "utils.distributed": "use torch.distributed",
}


def chosen_releases(only: int | None) -> list[Release]:
    """Returns the release with that major version, or for None all of them."""
    chosen = [release for release in RELEASES if only in (None, release.major)]
    if not chosen:
        raise ValueError(f"only must be 2, 3 or None, not {only!r}")
    return chosen


def is_package(module: str) -> bool:
    return any(name.startswith(f"{module}.") for name in SOURCES)


def missing(name: str) -> str:
    """Returns the message for a module, or a name in one, that the patch lacks."""
    replacements = (replacement for part, replacement in _REPLACEMENTS.items() if part in name)
    replacement = next(replacements, "use one of the names that docs/flash-attn.md lists")
    return f"{name} is not in fused-softmax's stand-in for flash-attn: {replacement}"
