"""Fine-tunes a Hugging Face model with and without `patch_loss`, and compares the two runs."""

import argparse
import copy
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from attention import patch_loss
from benchmarks.machine import default_device, describe
from benchmarks.memory import peak_bytes


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def train(title: str, model: Any, batches: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    losses = []
    peak = peak_bytes(lambda: loss_of(model, batches[0]).backward(), batches.device)  # this also compiles
    start = time.perf_counter()
    for tokens in batches:
        optimizer.zero_grad()
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    seconds = (time.perf_counter() - start) / len(batches)
    print(f"{title}: {seconds:.2f} s a step, and {peak / 2**20:.0f} MiB of activations and gradients")
    print("   ", *(f"{loss:.4f}" for loss in losses))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal model, or its folder"
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024, help="in a step")
    options = parser.parse_args()
    device = default_device()
    print(describe(device))

    text = "\n".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    places = torch.arange(options.steps * options.tokens) % len(tokens)
    batches = tokens[places].view(options.steps, 1, options.tokens).to(device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()

    plain = train("Plain", copy.deepcopy(model), batches)
    patch_loss(model)
    patched = train("Patched", model, batches)
    torch.testing.assert_close(patched, plain, rtol=1e-3, atol=0)
    print("The losses agree")


if __name__ == "__main__":
    main()
