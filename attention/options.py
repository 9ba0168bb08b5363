"""Attention's options: a descriptor for each, and the small typed groups in which their values travel.

The order of the groups and of their fields is that of the ops' schemas. CONTRIBUTING.md has the recipe for
a new option.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attention.descriptors import Dimension, Number, OptionalTensor, Setting
from attention.effects import Effect

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_LENGTH = 10**9
UNBOUNDED = 2**30  # a window size that no sequence exceeds, and that keeps positions within int32
LARGEST_REAL = torch.finfo(torch.float32).max / 2

_INDEX = (torch.int32,)
_PER_SEQUENCE = (Dimension.BATCH,)
_BOUNDARIES = (Dimension.BOUNDARIES,)
_PER_KV_HEAD = (Dimension.BATCH, Dimension.KV_HEADS)
_PER_SCORE = (Dimension.BATCH, Dimension.HEADS, Dimension.QUERIES, Dimension.KEYS)
_PER_TILE = (Dimension.BATCH, Dimension.HEADS, Dimension.OTHER, Dimension.OTHER)
_PER_LIST = (Dimension.SLOTS, Dimension.TOKENS, Dimension.KV_HEADS, Dimension.OTHER)
_ANGLES = (Dimension.POSITIONS, Dimension.PAIRS)


LEFT = Number("left", default=UNBOUNDED)
RIGHT = Number("right", default=UNBOUNDED)
TOP_LEFT = Setting("top_left", default=False)
ATTN_MASK = OptionalTensor(
    "attn_mask", axes=_PER_SCORE, dtypes=(torch.bool, *DTYPES), broadcasts=True, effect=Effect.MASK_TENSOR
)
KEY_MASK = OptionalTensor(
    "key_mask",
    axes=(Dimension.BATCH, Dimension.HEADS, Dimension.ONE, Dimension.KEYS),
    dtypes=(torch.bool, *DTYPES),
    broadcasts=True,
    effect=Effect.MASK_TENSOR,
)
MASK_MOD = Setting("mask_mod", default="", effect=Effect.MASK_MOD)
BLOCKS = OptionalTensor(
    "blocks", axes=_PER_TILE, dtypes=_INDEX, broadcasts=True, effect=Effect.BLOCK_SPARSITY
)
BLOCK_QUERIES = Setting("block_queries", default=0)
BLOCK_KEYS = Setting("block_keys", default=0)
ATTENTION_CHUNK = Number(
    "attention_chunk", default=0, least=0, greatest=MAX_LENGTH, effect=Effect.BAND, schema_version=2
)
INDICES = OptionalTensor(
    "indices", axes=_PER_LIST, dtypes=(torch.int32, torch.int64), effect=Effect.GATHER, schema_version=4
)
BLOCK_SIZE = Number(
    "block_size", default=1, least=1, greatest=MAX_LENGTH, effect=Effect.GATHER, schema_version=4
)


class Mask(NamedTuple):
    """Which keys a query sees."""

    left: int = LEFT.default  # keys before the query's diagonal; negative moves the band
    right: int = RIGHT.default
    top_left: bool = TOP_LEFT.default  # the diagonal goes through the first key, not through the last
    attn_mask: Tensor | None = None  # boolean, or a bias
    key_mask: Tensor | None = None  # like attn_mask, but with one row for all queries
    mask_mod: str = MASK_MOD.default  # see mods/program.py
    blocks: Tensor | None = None  # a block mask: EMPTY, PARTIAL or FULL for each block
    block_queries: int = BLOCK_QUERIES.default  # the size of those blocks
    block_keys: int = BLOCK_KEYS.default
    attention_chunk: int = ATTENTION_CHUNK.default  # a query sees only its diagonal's chunk of keys
    indices: Tensor | None = None  # sparse attention: a query sees only the blocks of keys that these name
    block_size: int = BLOCK_SIZE.default  # of those blocks


SCALE = Number("scale", public_name="softmax_scale", default=1.0, least=-LARGEST_REAL, greatest=LARGEST_REAL)
SOFTCAP = Number("softcap", default=0.0, least=0, greatest=LARGEST_REAL, effect=Effect.SOFTCAP)
SINK = OptionalTensor(
    "sink",
    public_name="learnable_sink",
    axes=(Dimension.HEADS,),
    dtypes=DTYPES,
    converted_to=torch.float32,
    effect=Effect.SINK,
)
TOKEN_SINK = OptionalTensor(
    "token_sink",
    public_name="learnable_sink",
    axes=(Dimension.SLOTS, Dimension.HEADS, Dimension.TOKENS),
    dtypes=DTYPES,
    converted_to=torch.float32,
    effect=Effect.SINK,
    schema_version=5,
)
ALIBI_SLOPES = OptionalTensor(
    "alibi_slopes",
    axes=(Dimension.BATCH, Dimension.HEADS),
    dtypes=DTYPES,
    broadcasts=True,
    converted_to=torch.float32,
    effect=Effect.BIAS,
)
SCORE_MOD = Setting("score_mod", default="", effect=Effect.SCORE_MOD)
CAPTURED = Setting("captured", default=())


class Score(NamedTuple):
    """What happens to a score."""

    scale: float = SCALE.default
    softcap: float = SOFTCAP.default
    sink: Tensor | None = None
    alibi_slopes: Tensor | None = None
    score_mod: str = SCORE_MOD.default
    captured: Sequence[Tensor] = CAPTURED.default  # the tensors that either mod reads
    token_sink: Tensor | None = None  # in place of `sink`: one for each query, laid out like the LSE

    @property
    def has_sink(self) -> bool:
        return self.sink is not None or self.token_sink is not None


DROPOUT_P = Setting("dropout_p", default=0.0)
SEED = OptionalTensor("seed", axes=(Dimension.OTHER,), dtypes=_INDEX, effect=Effect.DROPOUT)


class Dropout(NamedTuple):
    """Which probabilities are dropped."""

    dropout_p: float = DROPOUT_P.default
    seed: Tensor | None = None  # two random words


MAX_SEQLEN_Q = Setting("max_seqlen_q", default=UNBOUNDED)
MAX_SEQLEN_K = Setting("max_seqlen_k", default=UNBOUNDED)
CU_SEQLENS_Q = OptionalTensor("cu_seqlens_q", axes=_BOUNDARIES, dtypes=_INDEX, effect=Effect.QUERY_LENGTHS)
CU_SEQLENS_K = OptionalTensor("cu_seqlens_k", axes=_BOUNDARIES, dtypes=_INDEX, effect=Effect.KEY_LENGTHS)
CACHE_SEQLENS = OptionalTensor("cache_seqlens", axes=_PER_SEQUENCE, dtypes=_INDEX, effect=Effect.KEY_LENGTHS)
CACHE_LEFTPAD = OptionalTensor("cache_leftpad", axes=_PER_SEQUENCE, dtypes=_INDEX, effect=Effect.CACHE)
CACHE_BATCH_IDX = OptionalTensor("cache_batch_idx", axes=_PER_SEQUENCE, dtypes=_INDEX, effect=Effect.CACHE)
BLOCK_TABLE = OptionalTensor(
    "block_table", axes=(Dimension.SEQUENCES, Dimension.PAGES), dtypes=_INDEX, effect=Effect.CACHE
)
SEQUSED_Q = OptionalTensor("seqused_q", axes=_PER_SEQUENCE, dtypes=_INDEX, effect=Effect.QUERY_LENGTHS)
SEQUSED_K = OptionalTensor("seqused_k", axes=_PER_SEQUENCE, dtypes=_INDEX, effect=Effect.KEY_LENGTHS)
CU_SEQLENS_K_NEW = OptionalTensor("cu_seqlens_k_new", axes=_BOUNDARIES, dtypes=_INDEX, effect=Effect.CACHE)


class Lengths(NamedTuple):
    """Where each sequence's rows are."""

    max_seqlen_q: int = MAX_SEQLEN_Q.default  # UNBOUNDED is as long as the shapes allow
    max_seqlen_k: int = MAX_SEQLEN_K.default
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    cache_seqlens: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None  # of an append


def _descale(name: str, effect: Effect) -> OptionalTensor:
    return OptionalTensor(name, axes=_PER_KV_HEAD, dtypes=(torch.float32,), broadcasts=True, effect=effect)


Q_DESCALE = _descale("q_descale", Effect.SCORE_DESCALE)
K_DESCALE = _descale("k_descale", Effect.SCORE_DESCALE)
V_DESCALE = _descale("v_descale", Effect.VALUE_DESCALE)


class Descales(NamedTuple):
    """What q, k and v are multiplied by when they are read."""

    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


FIRST_BATCH = Number("first_batch", default=0)
FIRST_HEAD = Number("first_head", default=0)


class Shard(NamedTuple):
    """Where a DTensor's shard starts. Mods and dropout count sequences and heads in the whole."""

    first_batch: int = FIRST_BATCH.default
    first_head: int = FIRST_HEAD.default


# These are in no group. The append takes the first three, and plans make the others for their kernels.
COS = OptionalTensor("cos", public_name="rotary_cos", axes=_ANGLES, dtypes=DTYPES, effect=Effect.ROTARY)
SIN = OptionalTensor("sin", public_name="rotary_sin", axes=_ANGLES, dtypes=DTYPES, effect=Effect.ROTARY)
ROTARY_SEQLENS = OptionalTensor(
    "rotary_seqlens", axes=_PER_SEQUENCE, dtypes=_INDEX, effect=Effect.ROTARY, schema_version=3
)
BLOCK_LISTS = OptionalTensor("block_lists", axes=_PER_TILE, dtypes=_INDEX, effect=Effect.BLOCK_SPARSITY)
TILE_KINDS = OptionalTensor("tile_kinds", axes=_PER_TILE, dtypes=(torch.uint8,), effect=Effect.BLOCK_SPARSITY)
KEY_LISTS = OptionalTensor("key_lists", axes=_PER_LIST, dtypes=_INDEX, effect=Effect.GATHER)
DMASK = OptionalTensor("dmask", axes=_PER_SCORE, dtypes=(torch.float32,), effect=Effect.RECORD)
PROBABILITIES = OptionalTensor(
    "probabilities", axes=_PER_SCORE, dtypes=(torch.float32,), effect=Effect.RECORD
)
DCAPTURED = OptionalTensor(
    "dcaptured", axes=(Dimension.OTHER, Dimension.OTHER), dtypes=(torch.float64,), effect=Effect.SCORE_MOD
)

# Only the ops of weight_ops.py have these.
QUERY_POSITIONS = OptionalTensor(
    "query_positions", axes=(Dimension.TOKENS,), dtypes=_INDEX, effect=Effect.CHOSEN_QUERIES
)
DWEIGHTS = OptionalTensor("dweights", axes=_PER_SCORE, dtypes=DTYPES, effect=Effect.WEIGHT_GRADIENT)
MAX_SCORE = OptionalTensor(
    "max_score",
    axes=(Dimension.SLOTS, Dimension.HEADS, Dimension.TOKENS),
    dtypes=(torch.float32,),
    effect=Effect.MAX_SCORE,
)

# The JVP and the HVP take these. The sinks' tangent is per query, and the learned ones' like `dcaptured`.
MASK_TANGENT = OptionalTensor(
    "mask_tangent", axes=_PER_SCORE, dtypes=DTYPES, broadcasts=True, effect=Effect.TANGENT
)
SINK_TANGENT = OptionalTensor(
    "sink_tangent", axes=TOKEN_SINK.axes, dtypes=(torch.float32,), effect=Effect.TANGENT
)
LEARNED_TANGENT = OptionalTensor(
    "learned_tangent", axes=(Dimension.OTHER,), dtypes=(torch.float32,), effect=Effect.TANGENT
)
OPTIONAL_TANGENTS = (MASK_TANGENT, SINK_TANGENT, LEARNED_TANGENT)
HEAD_TANGENTS = ("q_tangent", "k_tangent", "v_tangent")
HVP_TOTALS = ("shift", "normaliser", "delta", "lse_tangent", "delta_tangent")  # what the HVP reads per query
