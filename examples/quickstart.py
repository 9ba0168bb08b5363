"""Runs the main functions on this machine's fast path, checks them, and times them beside PyTorch."""

import torch
import torch.nn.functional as F
from tabulate import tabulate

import fused_softmax
from attention import flash_attn_func
from benchmarks.machine import default_device, describe
from benchmarks.peers import attention_ref, flash_attention_2
from fused_softmax.reference import promised_error, relative_error
from fused_softmax.tools.timing import median_seconds


def main() -> None:
    device = default_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    print(
        f"{describe(device)}\nThe first run compiles three kernels, which takes about 20 seconds.\n",
        flush=True,
    )

    x = torch.randn(4096, 1024, dtype=dtype, device=device)
    q, k, v = torch.randn(3, 1, 1024, 8, 64, dtype=dtype, device=device)
    q_t, k_t, v_t = [tensor.transpose(1, 2).contiguous() for tensor in (q, k, v)]
    flash_attn = attention_ref()
    cases = {  # ours, PyTorch's, and the exact result
        "softmax, 4096 x 1024": (
            lambda: fused_softmax.softmax(x),
            lambda: x.softmax(-1),
            x.double().softmax(-1),
        ),
        "log_softmax, 4096 x 1024": (
            lambda: fused_softmax.log_softmax(x),
            lambda: x.log_softmax(-1),
            x.double().log_softmax(-1),
        ),
        "flash_attn_func, causal, 1024 tokens": (
            lambda: flash_attn_func(q, k, v, causal=True),
            lambda: F.scaled_dot_product_attention(q_t, k_t, v_t, is_causal=True).transpose(1, 2),
            flash_attn(q.double(), k.double(), v.double(), causal=True, upcast=False)[0],
        ),
    }

    table = []
    for name, (ours, pytorch, exact) in cases.items():
        error = relative_error(ours(), exact)
        allowed = promised_error(pytorch(), exact)
        if error > allowed:
            raise SystemExit(f"{name}: the error {error:.1e} exceeds {allowed:.1e}")
        our_time, their_time = median_seconds([ours, pytorch], device)
        table.append((name, error, allowed, our_time * 1e3, their_time * 1e3, their_time / our_time))
    headers = (str(dtype), "Error", "Allowed", "Ours, ms", "PyTorch, ms", "Speed-up")
    print(tabulate(table, headers, floatfmt=("", ".1e", ".1e", ".3f", ".3f", ".2f")))
    print("\nErrors are relative, against float64. For attention that is flash-attn's own attention_ref.")
    if device.type == "cuda":
        difference = relative_error(
            flash_attn_func(q, k, v, causal=True), flash_attention_2(q, k, v, causal=True)
        )
        print(f"The difference from FlashAttention 2's kernel is {difference:.1e}.")


if __name__ == "__main__":
    main()
