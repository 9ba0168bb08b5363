"""What an option makes a kernel do, and which of those things each kernel implements.

Rules about options are written as sets of the effects that they allow. So a new effect starts out refused by
every kernel and barred from every fast path, until it is added to a set.
"""

from enum import Enum, auto


class Effect(Enum):
    """One kind of work that an option adds to a kernel."""

    QUERY_LENGTHS = auto()  # a sequence has only some of q's rows
    KEY_LENGTHS = auto()  # a sequence has only some of k's rows, with anything at all after them
    CACHE = auto()  # a sequence's keys are found through a table, an offset or an append
    GATHER = auto()  # each query has a list of its own keys
    BAND = auto()  # a query sees one range of keys, which follows from its position
    BLOCK_SPARSITY = auto()  # a tile visits only the tiles in its list
    SCORE_DESCALE = auto()  # the scale differs by sequence and head
    SOFTCAP = auto()
    SCORE_MOD = auto()
    BIAS = auto()  # a term that is computed from positions is added to each score
    MASK_TENSOR = auto()  # each score reads an element: a boolean mask, or a bias
    MASK_MOD = auto()
    DROPOUT = auto()
    SINK = auto()  # the epilogue adds a score to each row's softmax
    VALUE_DESCALE = auto()  # the epilogue scales O
    RECORD = auto()  # the backward kernel writes an element for each score
    TANGENT = auto()  # an optional tensor has a forward-mode tangent
    ROTARY = auto()
    MAX_SCORE = auto()  # the epilogue stores each row's max score
    CHOSEN_QUERIES = auto()  # q has only some of the queries, so each score looks up its query's position
    WEIGHT_GRADIENT = auto()  # each score reads the gradient of its weight


Effects = frozenset[Effect]

ADDRESSING = frozenset({Effect.QUERY_LENGTHS, Effect.KEY_LENGTHS, Effect.CACHE})
DESCALES = frozenset({Effect.SCORE_DESCALE, Effect.VALUE_DESCALE})

# What kernels/common/ gives to every attention kernel, on every back end.
_SHARED = frozenset(
    {
        Effect.QUERY_LENGTHS,
        Effect.KEY_LENGTHS,
        Effect.BAND,
        Effect.SOFTCAP,
        Effect.SCORE_MOD,
        Effect.BIAS,
        Effect.MASK_TENSOR,
        Effect.MASK_MOD,
        Effect.SINK,
    }
)
_CACHED = _SHARED | DESCALES | {Effect.CACHE}
DECODE_EFFECTS = _CACHED | {Effect.GATHER}
FORWARD_EFFECTS = _CACHED | {Effect.DROPOUT, Effect.BLOCK_SPARSITY, Effect.MAX_SCORE}
_OF_WEIGHTS = frozenset({Effect.CHOSEN_QUERIES, Effect.WEIGHT_GRADIENT})
BACKWARD_EFFECTS = _SHARED | _OF_WEIGHTS | {Effect.DROPOUT, Effect.BLOCK_SPARSITY, Effect.RECORD}
WEIGHTS_EFFECTS = _SHARED | _OF_WEIGHTS | {Effect.DROPOUT, Effect.MAX_SCORE}
TANGENT_EFFECTS = (BACKWARD_EFFECTS - _OF_WEIGHTS) | {Effect.TANGENT}  # of the JVP and the HVP
# A gathered key's number in a kernel is its place in the list, so nothing here may read a score's position.
SPARSE_EFFECTS = ADDRESSING | DESCALES | {Effect.GATHER, Effect.SOFTCAP, Effect.SINK}
SPARSE_BACKWARD_EFFECTS = (SPARSE_EFFECTS & BACKWARD_EFFECTS) | {Effect.GATHER}
APPEND_EFFECTS = ADDRESSING | DESCALES | {Effect.ROTARY}
