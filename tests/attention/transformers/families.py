"""Makes a tiny model of any causal family in transformers, by shrinking its default configuration."""

import copy
import itertools

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)  # their model types
VOCABULARY = 211  # a prime, so that no other size equals it
FIRST_WORD = 10  # the special tokens are below it
LAYERS = 4
HEADS = 4
HEAD_DIM = 16
WIDTH = HEADS * HEAD_DIM
WINDOW = 8

# Each size, and the names by which the families know it.
# fmt: off
_NAMES = {
    VOCABULARY: [
        "vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input", "shape_vocab_size",
        "pronunciation_vocab_size", "encoder_hash_byte_group_vocab", "ngram_vocab_size_base",
    ],
    VOCABULARY - 3: ["unpadded_vocab_size"],
    WIDTH: [
        "hidden_size", "d_model", "n_embd", "emb_dim", "embedding_dim", "embedding_size", "lru_width",
        "input_embedding_size", "output_embedding_size", "word_embed_proj_dim", "out_hidden_size",
        "hidden_size_global", "backbone_hidden_size", "ple_embed_dim", "adapter_in_dim", "adapter_out_dim",
        "adapter_input_size",
    ],
    32: [
        "intermediate_size", "intermediate_size_mlp", "dense_intermediate_size", "moe_intermediate_size",
        "first_dense_intermediate_size", "mlp_only_intermediate_size", "shared_intermediate_size",
        "shared_expert_intermediate_size", "shared_experts_intermediate_size", "ffn_dim", "ffn_hidden_size",
        "moe_shared_expert_intermediate_size", "expert_ffn_hidden_size", "decoder_ffn_dim", "encoder_ffn_dim",
        "d_inner", "dff", "dim_ff", "mlp_dim", "feed_forward_size", "router_hidden_size", "prompt_mid_dim",
    ],
    HEAD_DIM: [
        "head_dim", "d_head", "dim_head", "kv_channels", "attention_head_size", "v_head_dim", "swa_head_dim",
        "index_head_dim", "indexer_head_dim", "linear_head_dim", "linear_key_head_dim", "global_head_dim",
        "linear_value_head_dim", "kv_lora_rank", "q_lora_rank", "o_lora_rank", "hc_lowrank", "adapter_rank",
        "hidden_size_per_layer_input", "mamba_d_state", "ssm_state_size", "state_size", "mamba_chunk_size",
        "chunk_size",
    ],
    WINDOW: [
        "sliding_window", "sliding_window_size", "attention_window_size", "attention_chunk_size",
        "qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "index_topk",
    ],
    4: [
        "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers",
        "num_decoder_layers", "num_encoder_layers", "num_blocks",
        "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads",
        "encoder_attention_heads", "num_decoder_attention_heads", "num_encoder_attention_heads",
        "swa_num_attention_heads", "index_n_heads", "indexer_n_heads", "linear_num_heads",
        "linear_num_key_heads", "linear_num_value_heads",
        "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "zero_expert_num",
    ],
    2: [
        "num_key_value_heads", "swa_num_key_value_heads", "num_experts_per_tok", "moe_topk", "moe_k",
        "top_k_experts", "num_kv_shared_layers", "conf_num_hidden_layers", "depth", "num_layers_per_stack",
    ],
    1: ["n_group", "topk_group", "n_groups", "first_k_dense_replace"],
}
# fmt: on
_SIZES = {name: size for size, names in _NAMES.items() for name in names}
_PER_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

# What some need beyond that, by the model type of a configuration or of its part. Many defaults do not run.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HYBRID = ["linear_attention", "full_attention"] * 2
_OPTIONS = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": 32},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "n_input_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": HEAD_DIM},
    "gemma3n_audio": {"vocab_size": 2, "vocab_offset": VOCABULARY - 2},
    "gemma3n_vision": {"vocab_size": 2, "vocab_offset": VOCABULARY - 4},
    "gemma3n_text": {"intermediate_size": 32},
    "git_vision_model": {"image_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "hunyuan_v1_dense": {"head_dim": HEAD_DIM},
    "hunyuan_v1_moe": {"head_dim": HEAD_DIM},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_tok": 2},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "ministral": {"head_dim": HEAD_DIM},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_DIM,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "hidden_dropout_prob": 0.0,  # it seeds its own dropout
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}

# The families that `tiny_model(family)(input_ids)` cannot run, and why.
NOT_RUNNABLE = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its language model",
    "gemma4_assistant": "it drafts from another model's states, and has no loss",
    "gemma4_unified_assistant": "it drafts from another model's states, and has no loss",
}


def tiny_config(family, **options):
    """Returns a configuration with each kind of layer that the default has. `options` are for its text."""
    default = AutoConfig.for_model(family)
    if family.startswith("musicgen"):  # the causal model is its decoder
        default = default.decoder
    return type(default)(**copy.deepcopy(_shrunk(default, options)))


def tiny_model(family, attn_implementation="eager", **options):
    """Returns a model of `tiny_config`, in training mode. Each call gives the same weights."""
    config = tiny_config(family, **options)
    torch.manual_seed(0)
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.text_config
    return kind._from_config(config, attn_implementation=attn_implementation).train()


def _shrunk(config, options):
    """Returns the arguments that make `config` tiny. It derives the others from those."""
    values = config.to_dict()
    changes = {name: _SIZES[name] for name, value in values.items() if name in _SIZES and _is_size(value)}
    changes |= {name: token for name, token in _SPECIAL_TOKENS.items() if values.get(name) is not None}
    for name in _PER_LAYER:
        if values.get(name) and not isinstance(getattr(type(config), name, None), property):
            kinds = dict.fromkeys(values[name])
            changes[name] = list(itertools.islice(itertools.cycle(kinds), LAYERS))
    if "kv_lora_rank" in changes:  # latent attention has no groups, and its head_dim is the rotated part
        changes |= {"num_key_value_heads": HEADS, "head_dim": changes.get("qk_rope_head_dim", HEAD_DIM)}
    if "is_decoder" in values:
        changes["is_decoder"] = True
    for name in config.sub_configs:
        part = getattr(config, name)
        if isinstance(part, PreTrainedConfig):
            changes[name] = _shrunk(part, options if name == "text_config" else {})
            if part.model_type:
                changes[name]["model_type"] = part.model_type
    changes |= _OPTIONS.get(config.model_type, {})
    return changes if "text_config" in changes else changes | options


def _is_size(value):
    return type(value) is int and value > 0


def tiny_batch(family, rows=2, length=12):
    """Returns a model's inputs, with labels of which the rows ignore different numbers."""
    generator = torch.Generator().manual_seed(0)
    # The labels are other tokens, or a family that does not shift them would have a loss of nearly 0.
    tokens, labels = torch.randint(
        FIRST_WORD, VOCABULARY - FIRST_WORD, (2, rows, length), generator=generator
    )
    labels = labels.masked_fill(torch.arange(length) < 2 * torch.arange(rows)[:, None], -100)
    if family == "git":  # its loss skips an image's tokens
        return dict(input_ids=tokens, labels=labels, pixel_values=torch.ones(rows, 3, 32, 32))
    if family.startswith("musicgen"):  # a token is one word of each of four codebooks
        return dict(input_ids=tokens.repeat_interleave(4, 0), labels=labels[..., None].repeat(1, 1, 4))
    return dict(input_ids=tokens, labels=labels)
