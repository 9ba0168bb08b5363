"""Replaces the CPU kernel that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run in inference.

That kernel forms the scores itself. On a GPU it calls `scaled_dot_product_attention`, and so needs no help.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from attention.api.patch.fused_call import FusedCall
from attention.api.patch.replacement import Arguments, Replacement, why_unreadable
from attention.options import DTYPES, MAX_LENGTH
from attention.problem import MAX_VALUE_DIM


def _why_not(arguments: Arguments) -> str | None:
    x = arguments["query"]
    width = arguments["embed_dim"]
    heads = arguments["num_head"]
    if arguments["need_weights"]:
        return "need_weights is set"
    if arguments["mask"] is not None:  # this kernel has rules of its own for masks, and for empty rows
        return "there is a mask: call torch.backends.mha.set_fastpath_enabled(False) to fuse it"
    if arguments["key"] is not x or arguments["value"] is not x:
        return "query, key and value are not one tensor"
    parameters = [arguments[name] for name in ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias")]
    reason = why_unreadable([x, *parameters])
    if reason is not None:
        return reason
    if x.dtype not in DTYPES or any(parameter.dtype != x.dtype for parameter in parameters):
        return f"query is {x.dtype}, or the parameters are not"
    shapes = [parameter.shape for parameter in parameters]
    if x.shape[2:] != (width,) or shapes != [(3 * width, width), (3 * width,), (width, width), (width,)]:
        return "the shapes do not agree with embed_dim"
    if heads <= 0 or width % heads != 0:
        return "num_head does not divide embed_dim"
    if width // heads > MAX_VALUE_DIM or x.shape[1] > MAX_LENGTH:
        return f"the head dimension is over {MAX_VALUE_DIM}, or a sequence is longer than {MAX_LENGTH}"
    return None


def _self_attention(arguments: Arguments) -> tuple[Tensor, None]:
    projected = F.linear(arguments["query"], arguments["qkv_weight"], arguments["qkv_bias"])
    q, k, v = projected.unflatten(2, (3, arguments["num_head"], -1)).permute(2, 0, 3, 1, 4)
    out, _ = FusedCall(q, k, v, bias=None, is_causal=False, top_left=True, scale=None).forward()
    return F.linear(out.transpose(1, 2).flatten(2), arguments["proj_weight"], arguments["proj_bias"]), None


REPLACEMENTS = [
    Replacement(torch.ops.aten._native_multi_head_attention.default, "CPU", _why_not, _self_attention)
]
