"""Generates text with a Hugging Face model, on our attention and on PyTorch's, and prints their speeds."""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attention
from benchmarks.machine import default_device, describe


def generate(model: Any, inputs: Any, tokens: int) -> tuple[list[int], float]:
    """The new tokens, and the seconds that they took."""
    start = time.perf_counter()
    out = model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    return out[0, -tokens:].tolist(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Explain how a rainbow forms.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument(
        "--prefill", type=int, default=1024, help="the length of a random prompt that is timed too"
    )
    options = parser.parse_args()
    device = default_device()
    print(describe(device))

    attention.register_transformers()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt").to(device)

    runs: dict[str, list[tuple[list[int], float]]] = {"fused_softmax": [], "sdpa": []}
    prefills: dict[str, list[float]] = {name: [] for name in runs}
    long_prompt = {"input_ids": torch.randint(len(tokenizer), (1, options.prefill), device=device)}
    long_prompt["attention_mask"] = torch.ones_like(long_prompt["input_ids"])
    for name in [*runs] * 4:  # in turns, and the first compiles
        model.set_attn_implementation(name)
        runs[name].append(generate(model, inputs, options.tokens))
        prefills[name].append(generate(model, long_prompt, 1)[1])
    for name, results in runs.items():
        speed = options.tokens / statistics.median(seconds for _, seconds in results[1:])
        prefill = options.prefill / statistics.median(prefills[name][1:])
        print(f"\n{name}: {speed:.1f} tokens per second, and {prefill:.0f} in a prefill of {options.prefill}")
        print(tokenizer.decode(results[0][0]))


if __name__ == "__main__":
    main()
