"""What an attention kernel computes, on any back end."""

from dataclasses import dataclass

_RAGGED = ("cu_seqlens_k", "seqused_k", "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table")


@dataclass(frozen=True)
class Variant:
    """What is computed, on any back end."""

    dtype: str
    optional: tuple[tuple[str, str], ...] = ()  # (name, dtype) of each optional tensor that is given
    scales_first: bool = False  # the scale is applied to the scores, rather than for free inside exp
    softcap: bool = False
    score_mod: str = ""
    mask_mod: str = ""
    captured: tuple[tuple[str, int], ...] = ()  # (dtype, rank) of each tensor that the mods read
    learned: tuple[int, ...] = ()  # the numbers of those that get a gradient
    float8: str = ""  # the dtype of k and v, if they have 8 bits
    latent: bool = False  # v is the first columns of k, and is not loaded again

    @property
    def has_mods(self) -> bool:
        return bool(self.score_mod or self.mask_mod)

    @property
    def is_plain(self) -> bool:
        """Whether nothing but the scale and the band touches a score."""
        changes = self.scales_first or self.has_mods or self.writes_per_score
        return not (changes or any(map(self.has, ("attn_mask", "key_mask", "seed", "block_lists"))))

    @property
    def is_register_heavy(self) -> bool:
        """Whether the work on a score takes so many registers that a wide head's tiles must be smaller."""
        gathers = self.captured or self.has("attn_mask") or self.has("key_mask") or self.writes_per_score
        return bool(gathers or (self.has("seed") and self.scales_first))

    @property
    def unrolls_scores(self) -> bool:
        """Whether a Hopper kernel can work on all of a tile's scores at once, rather than chunk by chunk."""
        if not self.is_register_heavy:
            return True
        does_more = (
            self.grad_needs_scores or self.has_mods or self.has("key_mask") or self.has("alibi_slopes")
        )
        return not does_more  # attn_mask alone takes few registers: see gpu/mask_entries.py

    @property
    def grad_needs_scores(self) -> bool:
        """Whether a score's gradient takes more than its probability, dP and delta."""
        return bool(self.softcap or self.score_mod or self.has("seed") or self.writes_per_score)

    @property
    def writes_per_score(self) -> bool:
        return self.has("dmask") or self.has("probabilities")

    @property
    def is_ragged(self) -> bool:
        """Whether a sequence's keys can end before their tensor does, with anything at all after them."""
        return any(map(self.has, _RAGGED))

    def has(self, name: str) -> bool:
        return name in dict(self.optional)
