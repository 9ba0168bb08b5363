"""Generates with a tiny DeepSeek V3.2, whose indexer chooses each query's keys, beside eager attention.

The weights are random, so nothing is downloaded and the tokens mean nothing. A trained model is loaded in the
same way, with `from_pretrained(name, attn_implementation="fused_softmax")`.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, DeepseekV32Config

import attention
from benchmarks.machine import default_device

VOCABULARY = 256


def tiny_deepseek(chosen: int) -> DeepseekV32Config:
    return DeepseekV32Config(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        first_k_dense_replace=2,  # no layer has experts
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=16,
        index_n_heads=16,
        index_head_dim=16,
        index_topk=chosen,
        initializer_range=0.2,  # with the usual small weights, it would hardly matter which keys are chosen
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.sparse_model", description=__doc__)
    parser.add_argument("--prompt", type=int, default=512, help="the length of the longer random prompt")
    parser.add_argument("--chosen", type=int, default=8, help="how many keys a query attends to")
    parser.add_argument("--tokens", type=int, default=12)
    options = parser.parse_args()
    device = default_device()

    attention.register_transformers()
    torch.manual_seed(0)
    config = tiny_deepseek(options.chosen)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="fused_softmax").to(device).eval()

    prompts = torch.randint(VOCABULARY, (2, options.prompt), device=device)
    is_token = torch.ones_like(prompts)
    is_token[1, : options.prompt // 2] = 0  # the second prompt is padded on the left
    settings = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens, "do_sample": False}

    print(f"Each query attends to {options.chosen} keys, after a prompt of {options.prompt}.")
    tokens = {}
    for name in ("fused_softmax", "eager"):
        model.set_attn_implementation(name)
        out = model.generate(prompts, attention_mask=is_token, pad_token_id=0, **settings)
        tokens[name] = out[:, options.prompt :].tolist()
        print(f"{name}:", *tokens[name], sep="\n  ")
    if tokens["fused_softmax"] != tokens["eager"]:
        raise SystemExit("The tokens differ.")
    print("The tokens equal eager's.")


if __name__ == "__main__":
    main()
