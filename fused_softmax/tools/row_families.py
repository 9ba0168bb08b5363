"""The row operations' families for `python -m fused_softmax check`, plainest first."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_softmax import reference
from fused_softmax.rows.api.functional import log_softmax, reduce, scan, softmax
from fused_softmax.rows.api.loss import cross_entropy
from fused_softmax.rows.api.sampling import sample
from fused_softmax.tools.family import Call, Family


def _narrow_softmax() -> Call:
    return Call(lambda x: softmax(x), lambda x: x.softmax(-1), {"x": torch.randn(37, 100)})


def _wide_softmax() -> Call:
    """From sm_90 on, a cluster of blocks shares such a row."""
    x = 4 * torch.randn(3, 2**16, dtype=torch.bfloat16)
    return Call(lambda x: softmax(x), lambda x: x.softmax(-1), {"x": x}, ("x",))


def _split_log_softmax() -> Call:
    """Too wide for any block or cluster, so a second launch merges the parts."""
    return Call(lambda x: log_softmax(x), lambda x: x.log_softmax(-1), {"x": torch.randn(1, 600_001)})


def _column_sums() -> Call:
    return Call(lambda x: reduce(x, "sum", dim=0), lambda x: x.sum(0), {"x": torch.randn(300, 72)})


def _cumulative_sums() -> Call:
    return Call(lambda x: scan(x, "sum"), lambda x: x.cumsum(-1), {"x": torch.randn(9, 3000)})


def _cross_entropy() -> Call:
    inputs = {"logits": torch.randn(33, 5003, dtype=torch.bfloat16), "target": torch.randint(5003, (33,))}
    ours = partial(cross_entropy, reduction="none")
    formula = partial(reference.cross_entropy, reduction="none")
    return Call(ours, formula, inputs, ("logits",))


def _sampling() -> Call:
    """Compares the least logit that is drawn. Four tokens are kept, and so many draws miss none."""
    filters: dict[str, Any] = dict(temperature=4.0, top_k=6, top_p=0.6, min_p=0.1)

    def ours(logits: Tensor) -> Tensor:
        tokens = sample(logits.expand(80, -1), **filters)
        # Not an index: `Family.launch` may run no kernel, and leave anything in the tokens.
        is_drawn = tokens[:, None] == torch.arange(len(logits), device=logits.device)
        return torch.where(is_drawn, logits, torch.inf).min()

    def formula(logits: Tensor) -> Tensor:
        return logits[reference.filtered_logits(logits, **filters).isfinite()].min()

    return Call(ours, formula, {"logits": torch.randn(5003)})


FAMILIES = (
    Family("softmax of narrow rows", _narrow_softmax),
    Family("sum along columns", _column_sums),
    Family("scan", _cumulative_sums),
    Family("softmax of wide rows, with its gradient", _wide_softmax),
    Family("log_softmax of a split row", _split_log_softmax),
    Family("cross-entropy, with its gradient", _cross_entropy),
    Family("sampling", _sampling),
)
