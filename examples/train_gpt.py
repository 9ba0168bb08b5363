"""Trains a small GPT twice, with our attention and with PyTorch's, then generates through the KV cache."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import flash_attn_func, flash_attn_with_kvcache
from benchmarks.machine import default_device

TEXT = b"".join(b"%d plus %d is %d. " % (a, b, a + b) for a in range(10) for b in range(10))
LAYERS = 2
HEADS = 4
DIM = 16
CONTEXT = 96
STEPS = 200
WIDTH = HEADS * DIM

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> out


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).unbind(2)
        x = x + self.project(attend(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, tokens: Tensor, attend: Attend, start: int = 0) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            x = self.tokens(tokens) + self.positions.weight[start : start + tokens.shape[1]]
            for layer, block in enumerate(self.blocks):
                x = block(x, partial(attend, layer))
            return self.head(x).float()


def ours(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return flash_attn_func(q, k, v, causal=True)


def pytorchs(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def train(model: GPT, attend: Attend, batches: Tensor) -> Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for batch in batches:
        loss = F.cross_entropy(model(batch[:, :-1], attend).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@torch.no_grad()
def generate(model: GPT, text: Tensor) -> Tensor:
    """Each step feeds only the tokens that the cache does not hold yet."""
    dtype = torch.bfloat16 if text.is_cuda else torch.float32
    caches = torch.empty(LAYERS, 2, 1, CONTEXT, HEADS, DIM, dtype=dtype, device=text.device)
    cached = 0

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k_cache, v_cache = caches[layer]
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=cached, causal=True)

    while text.shape[1] < CONTEXT:
        logits = model(text[:, cached:], attend, start=cached)
        cached = text.shape[1]
        text = torch.cat([text, logits[:, -1:].argmax(-1)], 1)
    return text


def main() -> None:
    torch.manual_seed(0)
    device = default_device()
    tolerance = 0.1 if device.type == "cuda" else 0.01
    data = torch.tensor(list(TEXT), device=device)
    batches = data.unfold(0, CONTEXT + 1, 1)[torch.randint(len(data) - CONTEXT, (STEPS, 8))]
    model = GPT().to(device)
    expected = train(copy.deepcopy(model), pytorchs, batches)
    losses = train(model, ours, batches)

    print("Step   Loss, ours   Loss, PyTorch")
    for step in [*range(0, STEPS, 25), STEPS - 1]:
        print(f"{step:4}   {losses[step]:10.5f}   {expected[step]:13.5f}")
    if not torch.allclose(losses, expected, rtol=tolerance):
        raise SystemExit("The loss curves differ.")

    prompt = data[None, :22]
    text = generate(model, prompt)
    print(f"\n{bytes(text[0].tolist()).decode()}\n")
    logits = model(text[:, :-1], pytorchs)
    regret = logits.amax(-1) - logits.gather(-1, text[:, 1:, None])[..., 0]
    if regret[:, prompt.shape[1] - 1 :].max() > tolerance:
        raise SystemExit("Without the cache, PyTorch's attention prefers other tokens.")
    print("The cache gives the same text as PyTorch's attention over the whole context.")


if __name__ == "__main__":
    main()
