"""Causal attention over a sequence that the ranks share: `torchrun --nproc-per-node 2 -m examples.ring`."""

import os

import torch
import torch.distributed as dist

from attention import flash_attn_func, ring_attention
from fused_softmax.reference import relative_error

TOKENS_PER_RANK = 1024


def main() -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    ranks = dist.get_world_size()

    torch.manual_seed(0)  # every rank makes the whole sequence, only to check its share against it
    whole = torch.randn(3, 1, ranks * TOKENS_PER_RANK, 8, 64)
    whole = (whole.cuda().bfloat16() if on_gpu else whole).requires_grad_()
    flash_attn_func(whole[0], whole[1], whole[2], causal=True).square().sum().backward()
    assert whole.grad is not None

    own = whole.detach().chunk(ranks, 2)[rank].requires_grad_()
    ring_attention(*own, causal=True).square().sum().backward()
    assert own.grad is not None

    error = relative_error(own.grad, whole.grad.chunk(ranks, 2)[rank])
    if error > torch.finfo(own.dtype).eps ** 0.5:
        raise SystemExit(f"Rank {rank}'s gradients are off by {error:.1e}")
    print(f"Rank {rank} of {ranks} has the gradients of one process, to {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
