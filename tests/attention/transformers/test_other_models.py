"""Encoders, cross-attention, vision models, and models with attention code of their own."""

import copy

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.attention.transformers.families import tiny_config
from tests.attention.transformers.models import (
    TINY,
    assert_agree,
    assert_generate_alike,
    assert_train_alike,
    batch,
    pair,
    twins,
)
from tests.support import exhaustive

ENCODERS = {
    "bert": TINY | {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
    "modernbert": TINY | {"local_attention": 8, "global_attn_every_n_layers": 2},
}
SEQ2SEQ = {
    "t5": {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "dropout_rate": 0},
    "bart": {"vocab_size": 99, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0},
}


@pytest.mark.parametrize("family", ENCODERS)
def test_encoders(no_dense_mask, family):
    inputs = batch("right")
    assert_train_alike(pair(AutoModel, family, ENCODERS[family]), inputs["attention_mask"] > 0, **inputs)


@pytest.mark.parametrize("family", SEQ2SEQ)
@exhaustive
def test_cross_attention_and_position_bias(no_dense_mask, family):
    models = pair(AutoModelForSeq2SeqLM, family, SEQ2SEQ[family] | {"decoder_start_token_id": 2})
    assert_train_alike(models, ..., **batch("right"), decoder_input_ids=torch.randint(3, 99, (3, 19)))
    for cache in ("dynamic", "static"):
        assert_generate_alike(models, **batch("right"), cache_implementation=cache)


def test_a_model_with_attention_code_of_its_own_is_still_right():
    inputs = batch("left")
    assert_train_alike(pair(AutoModel, "bloom", {"vocab_size": 99}), inputs["attention_mask"] > 0, **inputs)


@pytest.mark.parametrize("family", ["blt", "recurrent_gemma"])
@exhaustive
def test_models_whose_padded_positions_reach_real_tokens(family):
    models, inputs = twins(AutoModelForCausalLM.from_config, tiny_config(family)), batch("left")
    assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    assert_generate_alike(models, **inputs)


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SAM = {
    "vision_config": SMALL
    | {"output_channels": 32, "window_size": 3, "global_attn_indexes": [1]}
    | {"num_pos_feats": 16, "mlp_dim": 32, "initializer_range": 0.15},
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 32, "patch_size": 8},
    "mask_decoder_config": {
        "hidden_size": 32,
        "mlp_dim": 32,
        "num_attention_heads": 2,
        "iou_head_hidden_dim": 8,
    },
}


@pytest.mark.parametrize(
    ("family", "options", "inputs", "calls"),
    [
        ("sam", SAM, {"input_points": torch.full((2, 1, 1, 2), 9.0)}, 9),
        ("data2vec-vision", SMALL | {"use_relative_position_bias": True, "drop_path_rate": 0.0}, {}, 2),
        ("git", SMALL | {"vision_config": SMALL}, {"input_ids": torch.arange(1, 7).view(2, 3)}, 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_vision_models_with_their_own_table_of_attention_classes(launches, family, options, inputs, calls):
    pixels = torch.randn(2, 3, 32, 32)
    ours, eager = (
        copy.deepcopy(x).eval()(pixel_values=pixels, **inputs) for x in pair(AutoModel, family, options)
    )
    assert len(launches) >= calls
    assert_agree(*(out.get("pred_masks", out[0]) for out in (ours, eager)))


def test_an_encoder_that_does_not_say_so_is_not_causal():
    models = [model.eval() for model in pair(AutoModel, "layoutlm", TINY)]
    assert_agree(*(model.encoder(torch.arange(640.0).sin().view(1, 10, 64))[0] for model in models))


@exhaustive
def test_an_encoder_that_wrongly_says_that_it_is_causal():
    models = twins(AutoModel.from_config, tiny_config("bridgetower"))
    inputs = batch("right") | {"pixel_values": torch.randn(3, 3, 288, 288)}
    with torch.no_grad():
        assert_agree(*(model.eval()(**inputs).image_features for model in models))


@exhaustive
def test_a_model_that_needs_a_boolean_mask():
    """Under `eager` it gives NaN, so `sdpa` is the reference."""
    config = tiny_config("nemotron_asr_streaming_encoder")
    ours, other = twins(AutoModel.from_config, config)
    other.set_attn_implementation("sdpa")
    features = torch.randn(2, 200, config.num_mel_bins)
    is_frame = torch.arange(200) < torch.tensor([[200], [90]])
    results = [model.eval()(input_features=features, attention_mask=is_frame) for model in (ours, other)]
    assert_agree(*(out.last_hidden_state[out.attention_mask > 0] for out in results))
