"""Fine-tunes a Hugging Face model with its own loss and with `linear_cross_entropy`, and compares them."""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.machine import default_device, describe
from benchmarks.memory import peak_bytes
from fused_softmax import linear_cross_entropy


def own_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def fused_loss(model: Any, tokens: Tensor) -> Tensor:
    """The loss of a model like Llama. docs/losses.md has the recipe for others, and for a `Trainer`."""
    hidden = model.base_model(tokens, use_cache=False).last_hidden_state
    return linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:], dtype=torch.float32)


def train(model: Any, loss_of: Callable[[Any, Tensor], Tensor], batches: Tensor) -> list[float]:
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
    print(
        f"{loss_of.__name__}: {seconds:.2f} s a step, and {peak / 2**20:.0f} MiB of activations and gradients"
    )
    print("   ", *(f"{loss:.4f}" for loss in losses))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, or its folder"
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

    own, fused = (train(copy.deepcopy(model), loss_of, batches) for loss_of in (own_loss, fused_loss))
    torch.testing.assert_close(fused, own, rtol=1e-3, atol=0)
    print("The losses agree")


if __name__ == "__main__":
    main()
