"""One step of a serving engine: a packed batch over a paged cache, and each sequence's own tokens."""

from itertools import accumulate

import torch

from attention import flash_attn_varlen_func, flash_attn_with_kvcache, reference
from tests.attention.problems import boundaries, has_token_sinks, int32
from tests.support import NAN, assert_accurate

# (queries, keys): a prefill chunk, decodes, a draft, an empty sequence, a first prompt, and one with no keys.
MIXED = [(140, 300), (1, 1100), (1, 1), (5, 130), (0, 77), (33, 33), (2, 0)]
# The options of `Step` for each kind of cache.
CACHES = {
    "plain": {},
    "odd pages": {"page": 7},
    "float32": {"dtype": torch.float32},
    "float8": {"cache": torch.float8_e4m3fn},
    "latent": {"dims": (576, 512), "heads": (4, 1), "latent": True},
}


def last_passed(name, launches):
    """The tensor of this name in the last launch that has one."""
    return next(tensors[name] for _, tensors in reversed(launches) if name in tensors)


class Step:
    """K and V are strided views of one pool, with NaN wherever no sequence has a token.

    `latent` makes the values the first columns of the keys. `unowned` queries follow the last sequence.
    """

    def __init__(
        self,
        backend,
        lengths=MIXED,
        heads=(4, 2),
        dims=(64, 64),
        page=16,
        dtype=None,
        cache=None,
        latent=False,
        unowned=3,
    ):
        self.backend, self.lengths, self.page = backend, lengths, page
        queries, keys = zip(*lengths, strict=True)
        self.q = backend.randn(sum(queries) + unowned, heads[0], dims[0], dtype=dtype)
        self.cu_seqlens_q, self.seqused_k = boundaries(queries, backend.device), int32(backend, keys)
        needed = [-(-count // page) for count in keys]
        pages = torch.randperm(sum(needed) + 2)[: sum(needed)].split(needed)
        table = torch.full((len(lengths), max(needed) + 1), -7)
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        self.table, width = int32(backend, table), dims[0] if latent else sum(dims)
        self.tokens = [
            backend.randn(count, heads[1], width, dtype=dtype).to(cache or self.q.dtype) for count in keys
        ]
        self.pool = backend.tensor(NAN, self.q.dtype).expand(sum(needed) + 2, page, heads[1], width)
        self.pool = self.pool.contiguous().to(cache or self.q.dtype)
        self._columns = slice(dims[0]), slice(dims[1]) if latent else slice(dims[0], None)
        self.k, self.v = (self.pool[..., columns] for columns in self._columns)
        for number, tokens in enumerate(self.tokens):
            self.write(number, 0, tokens)

    def write(self, number, first, tokens):
        positions = torch.arange(first, first + len(tokens), device=tokens.device)
        places = self.table[number, positions // self.page].long(), positions % self.page
        self.pool.view(torch.uint8)[places] = tokens.view(torch.uint8)

    def varlen(self, **options):
        """As vLLM calls it."""
        longest = [max(side) for side in zip(*self.lengths, strict=True)]
        where = dict(cu_seqlens_q=self.cu_seqlens_q, seqused_k=self.seqused_k, block_table=self.table)
        where |= dict(max_seqlen_q=longest[0], max_seqlen_k=longest[1], return_softmax_lse=True)
        return flash_attn_varlen_func(**dict(q=self.q, k=self.k, v=self.v) | where | options)

    def kvcache(self, **options):
        """As SGLang calls it."""
        where = dict(page_table=self.table, cache_seqlens=self.seqused_k, cu_seqlens_q=self.cu_seqlens_q)
        where |= dict(max_seqlen_q=max(queries for queries, _ in self.lengths), return_softmax_lse=True)
        where["cu_seqlens_k_new"] = boundaries(self.seqused_k.tolist(), self.backend.device)
        return flash_attn_with_kvcache(**dict(q=self.q, k_cache=self.k, v_cache=self.v) | where | options)

    def withheld(self, counts):
        """Takes each sequence's last tokens out of the cache. Returns the arguments that append them."""
        new = [tokens[len(tokens) - count :] for tokens, count in zip(self.tokens, counts, strict=True)]
        for number, tokens in enumerate(new):
            blank = torch.full(tokens.shape, NAN, device=tokens.device).to(tokens.dtype)
            self.write(number, len(self.tokens[number]) - len(tokens), blank)
        k, v = (torch.cat(new)[..., columns] for columns in self._columns)
        before, edges = self.seqused_k - int32(self.backend, counts), boundaries(counts, self.backend.device)
        return dict(k=k, v=v, cache_seqlens=before, cu_seqlens_k_new=edges)

    def check(self, results, used=None, judge=assert_accurate, **options):
        exact, plain, single = (
            self.expected(dtype, used, options) for dtype in (torch.float64, self.q.dtype, torch.float32)
        )
        judge(results[0], exact[0], plain[0])
        judge(results[1], exact[1], single[1], what="lse")

    def expected(self, dtype, used, options):
        out = self.q.new_zeros(*self.q.shape[:2], self.v.shape[3], dtype=dtype)
        lse = out.new_full(out.shape[1::-1], -torch.inf)
        counts = [queries for queries, _ in self.lengths]
        for b, (start, count) in enumerate(zip(accumulate([0, *counts]), used or counts, strict=False)):
            own, rows = dict(options), slice(start, start + count)
            qkv = [self.q[rows], *(self.tokens[b][..., columns] for columns in self._columns)]
            for side, name in enumerate(("q_descale", "k_descale", "v_descale")):
                factors = own.pop(name, out.new_ones(())).expand(len(counts), self.k.shape[2])[b]
                qkv[side] = (
                    qkv[side].double()
                    * factors.repeat_interleave(qkv[side].shape[1] // len(factors))[:, None]
                )
            for name in own.keys() & {"score_mod", "mask_mod"}:
                own[name] = lambda *args, mod=own[name], b=b: mod(*args[:-4], args[-4] + b, *args[-3:])
            if has_token_sinks(own):
                own["learnable_sink"] = own["learnable_sink"][None, :, rows]
            if count:
                out[rows], lse[:, rows] = (
                    x[0] for x in reference.attention(*(x[None] for x in qkv), **own, dtype=dtype)
                )
        return out, lse
