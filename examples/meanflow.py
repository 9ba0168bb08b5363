"""Trains a small MeanFlow transformer, whose loss needs the network's forward-mode derivative.

MeanFlow (Geng et al., 2025) learns the average velocity u(z, r, t) between two times, so that one step
generates a sample. Its target is v - (t - r) du/dt, and du/dt is a JVP along the flow.
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention import scaled_dot_product_attention
from benchmarks.machine import default_device, describe
from benchmarks.memory import peak_bytes

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
WIDTH, HEADS, CHANNELS = 64, 2, 4


class Network(nn.Module):
    """Predicts the average velocity of (batch, tokens, channels) points from time r to time t."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.embed = nn.Linear(CHANNELS + 2, WIDTH)
        self.positions = nn.Parameter(torch.randn(tokens, WIDTH))
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.head = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, CHANNELS))

    def forward(self, z: Tensor, r: Tensor, t: Tensor, attend: Attend) -> Tensor:
        times = torch.cat([r, t], 2).expand(-1, z.shape[1], -1)
        x = self.embed(torch.cat([z, times], 2)) + self.positions
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.head(x + attend(q, k, v).transpose(1, 2).flatten(2))


def meanflow_loss(network: Network, data: Tensor, attend: Attend) -> Tensor:
    r, t = torch.rand(2, len(data), 1, 1, device=data.device).sort(0).values
    noise = torch.randn_like(data)
    z = (1 - t) * data + t * noise
    velocity = noise - data
    # One pass gives u and du/dt. Along the flow z moves by the velocity, r stands still and t advances.
    along_flow = velocity, torch.zeros_like(r), torch.ones_like(t)
    u, du_dt = torch.func.jvp(lambda *point: network(*point, attend), (z, r, t), along_flow)[:2]
    return F.mse_loss(u, (velocity - (t - r) * du_dt).detach())


def pytorch_math(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """PyTorch's only attention that has a forward mode. It holds every score."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v)


def train(attend: Attend, steps: int, tokens: int, device: torch.device) -> list[float]:
    torch.manual_seed(0)
    network = Network(tokens).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    phases = torch.linspace(0, 12, tokens, device=device)[:, None] + torch.arange(CHANNELS, device=device)
    losses = []

    def step() -> None:
        waves = (phases + torch.rand(4, 1, 1, device=device)).sin()
        loss = meanflow_loss(network, waves, attend)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    peak = peak_bytes(step, device)
    for _ in range(steps - 1):
        step()
    print(
        f"{attend.__name__}: loss {losses[0]:.4f} to {losses[-1]:.4f}, with a peak of {peak / 2**20:.0f} MiB"
    )
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.meanflow", description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    device = default_device()
    print(describe(device))
    ours = train(scaled_dot_product_attention, options.steps, options.tokens, device)
    theirs = train(pytorch_math, options.steps, options.tokens, device)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    print("The losses agree")


if __name__ == "__main__":
    main()
