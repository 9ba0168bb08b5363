"""Every public function beside its formula in plain PyTorch, for the tests of each transform."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

import attention
import fused_softmax as fs
from attention import reference as attention_reference
from fused_softmax import reference


class Function(NamedTuple):
    """`shapes` has a word for each argument, whose letters are sizes. All arguments are floats.

    A derivative that it does not have must be an error.
    """

    ours: Callable
    theirs: Callable
    shapes: str
    has_gradient: bool = True
    has_forward_mode: bool = True
    has_second_derivative: bool = True

    def arguments(self, **sizes):
        sizes = dict(b=2, h=4, g=2, q=5, k=7, d=8, t=40) | {str(n): n for n in range(4)} | sizes
        return [torch.randn([sizes[letter] for letter in word]) for word in self.shapes.split()]


def formula(q, k, v, change=lambda scores, i, j: scores):
    """On (batch, seq, heads, dim)."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2).transpose(1, 2) for x in (k, v))
    scores = q.transpose(1, 2) @ k.mT * q.shape[3] ** -0.5
    scores = change(scores, torch.arange(q.shape[1])[:, None], torch.arange(k.shape[2]))
    return (scores.softmax(-1) @ v).transpose(1, 2)


def causal(scores, i, j):
    return scores.masked_fill(j - len(j) > i - len(i), -torch.inf)


def learned(table, slopes):
    return lambda score, b, h, i, j: score * (1 + b) + table[h, i - j] + slopes[h] * (i - j).abs()


def learned_formula(q, k, v, table, slopes):
    def change(scores, i, j):
        factors = 1 + torch.arange(len(q)).view(-1, 1, 1, 1)
        scores = scores * factors + table[:, i - j] + slopes[:, None, None] * (i - j).abs()
        return scores.masked_fill((i + j) % 3 == 1, -torch.inf)

    return formula(q, k, v, change)


def not_every_third(b, h, i, j):
    return (i + j) % 3 != 1


def flex(q, k, v, table, slopes, block_mask=None):
    block_mask = block_mask or BLOCK_MASK
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = attention.flex_attention(q, k, v, learned(table, slopes), block_mask, enable_gqa=True)
    return out.transpose(1, 2)


def varlen(q, k, v):
    edges = [torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1] for x in (q, k)]
    packed = (x.flatten(0, 1) for x in (q, k, v))
    out = attention.flash_attn_varlen_func(*packed, *edges, q.shape[1], k.shape[1], causal=True)
    return out.view(q.shape)


def named_keys(q, k):
    """The keys 0 and i for query i, and none for its third entry."""
    own = torch.arange(q.shape[1], device=q.device) % k.shape[1]
    return torch.stack([own, own * 0, own * 0 - 1], -1)[None, :, None].expand(q.shape[0], -1, 1, -1)


def sparse(q, k, v):
    return attention.sparse_attention(q, k, v, named_keys(q, k))


def sparse_formula(q, k, v):
    def change(scores, i, j):
        return scores.masked_fill((j != 0) & (j != i % k.shape[1]), -torch.inf)

    return formula(q, k, v, change)


def sunk(q, k, v, sink):
    return attention.flash_attn_func(q, k, v, learnable_sink=sink)


def with_sink(q, k, v, sink):
    def change(scores, i, j):
        return torch.where(j == 0, sink[:, None, None] if sink.dim() == 1 else sink[..., None], scores)

    return formula(q, *(F.pad(x, (0, 0, 0, 0, 1, 0)) for x in (k, v)), change)


def causal_scores(q, k, rows=slice(None)):
    scores = q[:, rows].transpose(1, 2) @ k.repeat_interleave(q.shape[2] // k.shape[2], 2).permute(0, 2, 3, 1)
    ahead = torch.arange(k.shape[1]) - k.shape[1] > torch.arange(q.shape[1])[rows, None] - q.shape[1]
    return (scores * q.shape[3] ** -0.5).masked_fill(ahead, -torch.inf)


def statistics(q, k):
    return torch.cat(attention.attention_statistics(q, k, causal=True), -1)


def statistics_formula(q, k):
    scores = causal_scores(q, k)
    weights = scores.softmax(-1)
    entropy = torch.special.entr(weights).sum(-1)
    return torch.cat([scores.amax(-1), scores.logsumexp(-1), entropy, weights.sum(2)], -1)


def plus_max_score(q, k, v):
    out, max_score = attention.flash_attn_func(q, k, v, causal=True, return_max_score=True)
    return out + max_score.mT[..., None]


def plus_max_score_formula(q, k, v):
    scores = causal_scores(q, k)
    out = scores.softmax(-1) @ v.repeat_interleave(q.shape[2] // k.shape[2], 2).transpose(1, 2)
    return (out + scores.detach().amax(-1, keepdim=True)).transpose(1, 2)


def append(q, k, v):
    lengths = torch.zeros(q.shape[0], dtype=torch.int32, device=q.device)
    return attention.flash_attn_with_kvcache(q, k * 0, v * 0, k, v, cache_seqlens=lengths)


def gated(x, by_column, by_row):
    return (x + by_column).softmax(-1) * by_row[..., None]


def labels(x):
    return torch.where(x[:, 0] > 1, -100, (-x).argmax(1))


def loss(function, **options):
    return lambda x: function(x, labels(x), torch.arange(1.0, x.shape[1] + 1, device=x.device), **options)


def linear_loss(x, weight, bias, **options):
    return fs.linear_cross_entropy(x, weight, labels(x.mT[:, :3]), linear_bias=bias, **options)


def linear_formula(x, weight, bias, **options):
    return F.cross_entropy(F.linear(x, weight, bias).mT, labels(x.mT[:, :3]), **options)


def with_entropy(function):
    return lambda x, *weight: torch.stack(function(x, x[..., :3].argmax(-1), *weight), -1)


def scored(x, weight, bias):
    target = labels(x.mT[:, :3])
    options = dict(ignore_index=-100, return_entropy=True, return_predictions=True)
    log_probs, entropy, predictions = fs.token_log_probs(
        x, target, linear_weight=weight, linear_bias=bias, **options
    )
    return torch.stack([log_probs, entropy, predictions.float()], -1)


def scored_formula(x, weight, bias):
    target, logits = labels(x.mT[:, :3]), F.linear(x, weight, bias)
    is_ignored = target == -100
    log_probs, entropy = (
        each.masked_fill(is_ignored, 0) for each in reference.token_log_probs(logits, target.clamp(min=0))
    )
    return torch.stack([log_probs, entropy, logits.argmax(-1).masked_fill(is_ignored, -1).float()], -1)


def plus_predictions(x):
    losses, predictions = fs.cross_entropy(x, labels(x), reduction="none", return_predictions=True)
    return losses + predictions


def plus_predictions_formula(x):
    return F.cross_entropy(x, labels(x), reduction="none") + x.argmax(1).masked_fill(labels(x) == -100, -1)


def distilled(x, weight, bias, teacher, teacher_weight):
    layers = dict(linear_weight=weight, linear_bias=bias, teacher_linear_weight=teacher_weight)
    return fs.kl_divergence(x, teacher, **layers)


def distilled_formula(x, weight, bias, teacher, teacher_weight):
    return reference.kl_divergence(F.linear(x, weight, bias), F.linear(teacher, teacher_weight))


def layer(module, **options):
    def attend(x, memory, padding):
        mask = torch.ones(x.shape[1], memory.shape[1], dtype=torch.bool, device=x.device).triu(1)
        mask = torch.zeros(mask.shape, device=x.device).masked_fill(mask, -torch.inf)
        return module(x, memory, memory, padding, need_weights=False, attn_mask=mask, **options)[0]

    attend.module = module
    return attend


BLOCK_MASK = create_block_mask(not_every_third, None, None, 5, 7, "cpu")
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    THEIR_LAYER = torch.nn.MultiheadAttention(8, 2, batch_first=True).requires_grad_(False)
OUR_LAYER = attention.MultiheadAttention(8, 2, batch_first=True).requires_grad_(False)
OUR_LAYER.load_state_dict(THEIR_LAYER.state_dict())

QKV = "bqhd bkgd bkgd"
FUNCTIONS = {
    "softmax": Function(lambda x: fs.softmax(x, 2), lambda x: x.softmax(2), "bhqk"),
    "softmax with options": Function(
        lambda x, bias: fs.softmax(x, scale=0.5, bias=bias, mask=bias < 9, causal=True),
        lambda x, bias: causal(
            x * 0.5 + bias, torch.arange(x.shape[2])[:, None], torch.arange(x.shape[3])
        ).softmax(-1),
        "bhqk h1k",
    ),
    "log_softmax": Function(fs.log_softmax, lambda x: x.log_softmax(-1), "bhqk"),
    "logsumexp": Function(fs.logsumexp, lambda x: x.logsumexp(-1), "bhqk"),
    "var": Function(lambda x: fs.reduce(x, "var", keepdim=True), lambda x: x.var(-1, keepdim=True), "bhqk"),
    "max": Function(lambda x: fs.reduce(x, "max", 2), lambda x: x.amax(2), "bhqk"),
    "cumsum": Function(lambda x: fs.scan(x, "sum"), lambda x: x.cumsum(-1), "bhqk"),
    **{
        f"cross_entropy {reduction}": Function(
            *(loss(f, reduction=reduction, label_smoothing=0.1) for f in (fs.cross_entropy, F.cross_entropy)),
            "bkhq",
        )
        for reduction in ("mean", "sum", "none")
    },
    **{
        f"linear_cross_entropy {reduction}": Function(
            *(partial(f, reduction=reduction) for f in (linear_loss, linear_formula)), "bqd kd k"
        )
        for reduction in ("mean", "none")
    },
    "token_log_probs": Function(
        with_entropy(partial(fs.token_log_probs, return_entropy=True)),
        with_entropy(reference.token_log_probs),
        "bhqk",
    ),
    "token_log_probs of hidden states": Function(
        with_entropy(lambda x, y, w: fs.token_log_probs(x, y, linear_weight=w, return_entropy=True)),
        with_entropy(lambda x, y, w: reference.token_log_probs(x @ w.T, y)),
        "bqd kd",
    ),
    "token_log_probs with predictions": Function(scored, scored_formula, "bqd kd k"),
    "cross_entropy with predictions": Function(plus_predictions, plus_predictions_formula, "bkhq"),
    "kl_divergence": Function(fs.kl_divergence, reference.kl_divergence, "bhqk bhqk"),
    "kl_divergence of hidden states": Function(distilled, distilled_formula, "bqd kd k bq3 k3"),
    "kl_divergence from given logits, mean": Function(
        lambda x, w, teacher: fs.kl_divergence(x, teacher, linear_weight=w, reduction="mean"),
        lambda x, w, teacher: reference.kl_divergence(x @ w.T, teacher).mean(),
        "bqd kd bqk",
    ),
    "fuse_rows": Function(fs.fuse_rows(gated), gated, "bhqk k bhq"),
    "flash": Function(
        lambda *qkv: attention.flash_attn_func(*qkv, causal=True), lambda *qkv: formula(*qkv, causal), QKV
    ),
    "one query": Function(attention.flash_attn_func, formula, "b1hd bkgd bkgd"),
    "sink": Function(sunk, with_sink, f"{QKV} h"),
    "token sink": Function(sunk, with_sink, f"{QKV} bhq"),
    "mods": Function(
        lambda q, k, v, *rest: attention.flash_attn_func(
            q, k, v, score_mod=learned(*rest), mask_mod=not_every_third
        ),
        learned_formula,
        f"{QKV} ht h",
    ),
    "flex": Function(flex, learned_formula, f"{QKV} ht h"),
    "qkvpacked": Function(attention.flash_attn_qkvpacked_func, lambda x: formula(*x.unbind(2)), "bq3hd"),
    "varlen": Function(varlen, lambda *qkv: formula(*qkv, causal), QKV),
    "sparse": Function(sparse, sparse_formula, QKV, has_forward_mode=False, has_second_derivative=False),
    "kvcache": Function(append, formula, QKV, has_gradient=False, has_forward_mode=False),
    "sdpa": Function(
        *(
            lambda *qkv, f=f: f(*qkv, is_causal=True, enable_gqa=True)
            for f in (attention.scaled_dot_product_attention, F.scaled_dot_product_attention)
        ),
        "bhqd bgkd bgkd",
    ),
    "sdpa with a bias": Function(
        attention.scaled_dot_product_attention,
        lambda q, k, v, bias: (q @ k.mT * q.shape[3] ** -0.5 + bias).softmax(-1) @ v,
        "bhqd bhkd bhkd hqk",
    ),
    "layer": Function(layer(OUR_LAYER), layer(THEIR_LAYER), "bqd bkd bk"),
    "causal layer": Function(layer(OUR_LAYER, is_causal=True), layer(THEIR_LAYER), "bqd bkd bk"),
    "select_keys": Function(
        *(partial(f, count=3, causal=True) for f in (attention.select_keys, attention_reference.select_keys)),
        "bq3d bkd bq3",
        has_gradient=False,
    ),
    "max score": Function(plus_max_score, plus_max_score_formula, QKV),
    "merge": Function(
        lambda outs, lses: attention.merge_attention_states(outs, lses)[0],
        lambda outs, lses: (lses.softmax(0).mT[..., None] * outs).sum(0),
        "3bqhd 3bhq",
    ),
}
WEIGHTS = {
    "weights": Function(
        partial(attention.attention_weights, causal=True),
        lambda *qk: causal_scores(*qk).softmax(-1),
        "bqhd bkgd",
    ),
    "chosen weights": Function(
        partial(attention.attention_weights, causal=True, queries=slice(-4, -1, 2)),
        lambda *qk: causal_scores(*qk, slice(-4, -1, 2)).softmax(-1),
        "bqhd bkgd",
    ),
    "statistics": Function(statistics, statistics_formula, "bqhd bkgd", has_gradient=False),
}
FUNCTIONS |= {
    name: function._replace(has_forward_mode=False, has_second_derivative=False)
    for name, function in WEIGHTS.items()
}


def with_gradients(function, arguments, has_gradient=True):
    """The result, and the gradients of a fixed function of it."""
    leaves = [x.detach().requires_grad_(has_gradient) for x in arguments]
    out = function(*leaves)
    return out, *(torch.autograd.grad(out.asinh().sum(), leaves) if has_gradient else ())


def assert_agree(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
