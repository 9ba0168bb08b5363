"""A serving engine's steps over a paged cache: decode, a mixed batch, latent attention and 8-bit caches."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attention import flash_attn_varlen_func, flash_attn_with_kvcache, reference
from benchmarks import attention_workloads, peers
from benchmarks.workload import Call, Entry, Setting, Workload

Lengths = Sequence[tuple[int, int]]  # the queries and the keys of each sequence


def steps(setting: Setting) -> Iterator[Entry]:
    batch, keys = setting.sized((4, 8192), (32, 8192), (1, 256))
    even = [(1, keys)] * batch
    size = f"{batch} x 32/8 heads, {keys} keys, dim 128"
    for page in (1, 16, 256):
        for function in ("varlen", "kvcache"):
            yield Entry(
                f"paged decode, {function}",
                f"{size}, pages of {page}",
                partial(decode, even, page, function, setting),
            )
    uneven = [(1, 8 * keys)] + [(1, keys // 4)] * (batch - 1)
    yield Entry("paged decode, one long sequence", size, partial(decode, uneven, 16, "varlen", setting))
    for float8 in (torch.float8_e4m3fn, torch.float8_e5m2):
        yield Entry(
            f"decode from {float8}".replace("torch.", ""), size, partial(from_8_bits, even, float8, setting)
        )
    for chunk in setting.sized([64, 256], [512, 2048], [64]):
        mix = [(chunk, 2 * chunk), *[(4, keys // 4)] * batch, (0, 16), *[(1, keys // 4)] * 2 * batch]
        name = f"a chunk of {chunk}, {batch} drafts and {2 * batch} decodes of {keys // 4} keys"
        yield Entry("mixed step", name, partial(mixed, mix, setting))
    for heads in [16] if setting.rehearses else [16, 64, 128]:
        many = [(1, keys // 2)] * setting.sized(4, 128, 1)
        yield Entry(
            "latent decode",
            f"{len(many)} x {heads} heads, {keys // 2} keys",
            partial(latent, many, heads, setting),
        )
    shape = attention_workloads.Shape(*setting.sized((1, 1024, 2, 512), (4, 4096, 4, 512), (1, 64, 1, 512)))
    for passes, name in {"forward": "attention, causal", "both": "attention and backward, causal"}.items():
        build = partial(attention_workloads.attention, shape, setting, True, passes)
        yield Entry(name, str(shape), build)


class Batch:
    """Sequences whose pages are scattered over a pool."""

    def __init__(
        self,
        lengths: Lengths,
        setting: Setting,
        page: int = 16,
        heads: tuple[int, int] = (32, 8),
        dim: int = 128,
    ) -> None:
        queries, self.keys = zip(*lengths, strict=True)
        pages = [-(-count // page) for count in self.keys]
        self.q = setting.randn(sum(queries), heads[0], dim)
        self.starts = [0, *accumulate(queries)]
        self.k, self.v = setting.randn(2, sum(pages), page, heads[1], dim)
        order = torch.randperm(sum(pages), dtype=torch.int32, device=setting.device)
        self.table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
        self.edges, self.used = (order.new_tensor(values) for values in (self.starts, self.keys))
        self.longest = max(queries), max(self.keys)

    def varlen(self, **options: Any) -> Call:
        where: dict[str, Any] = dict(seqused_k=self.used, block_table=self.table, causal=True) | options
        return partial(
            flash_attn_varlen_func, self.q, self.k, self.v, self.edges, None, *self.longest, **where
        )

    def kvcache(self, own: slice = slice(None)) -> Call:
        """For the sequences in `own`, which must have equally many queries."""
        first, stop, _ = own.indices(len(self.keys))
        q = self.q[self.starts[first] : self.starts[stop]].unflatten(0, (stop - first, -1))
        where: dict[str, Any] = dict(cache_seqlens=self.used[own], page_table=self.table[own], causal=True)
        return lambda: flash_attn_with_kvcache(q, self.k, self.v, **where).flatten(0, 1)

    def flash_attn(self) -> dict[str, Call]:
        tensors = (self.q, self.k, self.v)
        ragged = dict(cu_seqlens_q=self.edges, max_seqlen_q=self.longest[0])
        ragged |= dict(page_table=self.table, causal=True)
        third = peers.flash_attn("flash_attn_with_kvcache")
        fourth = peers.flash_attn("flash_attn_varlen_func")
        return {
            "flash-attn 3": partial(third["flash-attn 3"], *tensors, cache_seqlens=self.used, **ragged),
            "flash-attn 4": partial(fourth["flash-attn 4"], *tensors, seqused_k=self.used, **ragged),
        }

    def exact(self) -> Tensor:
        outs = []
        for number, count in enumerate(self.keys):
            q = self.q[None, self.starts[number] : self.starts[number + 1]]
            k, v = (x[self.table[number]].flatten(0, 1)[None, :count] for x in (self.k, self.v))
            outs.append(reference.attention(q, k, v, causal=True, dtype=torch.float32)[0][0])
        return torch.cat(outs)


def decode(lengths: Lengths, page: int, function: str, setting: Setting) -> Workload:
    batch = Batch(lengths, setting, page)
    others = batch.flash_attn() if setting.on_gpu else {}
    return Workload(getattr(batch, function)(), others, batch.exact, bytes=2 * batch.k.nbytes)


def from_8_bits(lengths: Lengths, float8: torch.dtype, setting: Setting) -> Workload:
    batch = Batch(lengths, setting)
    narrow = [x.to(float8) for x in (batch.k, batch.v)]
    batch.k, batch.v = (x.to(setting.dtype) for x in narrow)
    wide = batch.varlen()
    ones = torch.ones(len(lengths), 8, device=setting.device)
    batch.k, batch.v = narrow
    ours = batch.varlen(k_descale=ones, v_descale=ones)
    return Workload(ours, {"our cache in q's dtype": wide}, batch.exact, bytes=2 * narrow[0].nbytes)


def mixed(lengths: Lengths, setting: Setting) -> Workload:
    """Its parts are a call for the chunk, one for the drafts and one for the decodes."""
    batch = Batch(lengths, setting)
    counts = [queries for queries, _ in lengths]
    kinds = [slice(counts.index(n), counts.index(n) + counts.count(n)) for n in dict.fromkeys(counts) if n]
    parts = [batch.kvcache(own=own) for own in kinds]
    others: dict[str, Call] = {"its parts": lambda: torch.cat([part() for part in parts])}
    if setting.on_gpu:
        others |= batch.flash_attn()
    return Workload(batch.varlen(), others, batch.exact, bytes=2 * batch.k.nbytes)


def latent(lengths: Lengths, heads: int, setting: Setting) -> Workload:
    batch = Batch(lengths, setting, 64, (heads, 1), 576)
    batch.v = batch.k[..., :512]
    return Workload(batch.kvcache(), {}, batch.exact, bytes=batch.k.nbytes)
