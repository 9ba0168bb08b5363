"""Small models with our attention and with `eager`, and the comparison of the two."""

import copy

import torch
from transformers import AutoConfig

from attention import register_transformers
from fused_softmax.reference import relative_error

register_transformers()

TINY = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "pad_token_id": 0, "initializer_range": 0.15}
GROUPED = TINY | {"num_key_value_heads": 2, "head_dim": 64}
ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED | ALTERNATING | {"attn_logit_softcapping": 0.7},
    "gpt_oss": GROUPED | ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma4_text": GROUPED  # its full layers have heads of 512, and the last two share the first two's keys
    | {"sliding_window": 7, "layer_types": ALTERNATING["layer_types"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8},
    "gpt2": TINY
    | {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "scale_attn_by_inverse_layer_idx": True},
}
CHUNKED = GROUPED | {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "moe_layers": []}


def pair(auto, family, options, implementation="fused_softmax"):
    config = AutoConfig.for_model(family, **options)
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name)
        for name in (implementation, "eager")
    )
    for name, weight in eager.named_parameters():
        if name.endswith("q_norm.weight") and family == "gemma4_text":  # it has no other scale for its scores
            weight.data /= len(weight) ** 0.5
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def twins(make, config):
    """Returns `make(config)` with our attention and with `eager`, and with the same weights.

    Each linear layer keeps its input's scale. With the usual small weights, all scores would be near 0.
    """
    torch.manual_seed(0)
    ours, eager = (
        make(copy.deepcopy(config), attn_implementation=name) for name in ("fused_softmax", "eager")
    )
    for layer in eager.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=max(layer.in_features, 1) ** -0.5)
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def batch(side, length=24):
    is_token = torch.arange(length) < torch.tensor([[length], [5], [length - 3]])
    return {
        "input_ids": torch.randint(3, 99, (3, length)),
        "attention_mask": (is_token if side == "right" else is_token.flip(1)).long(),
    }


def assert_agree(actual, expected):
    """A wrong mask is off by a tenth or more."""
    assert relative_error(actual, expected) < 5e-5


def assert_train_alike(models, real, **inputs):
    """On the `real` tokens."""
    results = []
    for model in models:
        out = model.train()(**inputs)[0][real]
        out.sin().sum().backward()
        results.append((out, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])))
    for sides in zip(*results, strict=True):
        assert_agree(*sides)


def assert_generate_alike(models, **inputs):
    options = {
        "max_new_tokens": 9,
        "min_new_tokens": 9,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, eager = (model.eval().generate(**inputs, **options, do_sample=False) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_agree(torch.stack(ours.logits), torch.stack(eager.logits))
