"""Decoders train and generate as they do with `eager`, and their masks stay bands."""

import copy
import inspect

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from attention.api.transformers.band_mask import BandMask
from tests.attention.problems import counted_plans
from tests.attention.transformers.models import (
    CHUNKED,
    DECODERS,
    GROUPED,
    assert_generate_alike,
    assert_train_alike,
    batch,
    pair,
)
from tests.support import ONE_GPU, assert_accurate, exhaustive, exhaustive_except, on, quick


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", DECODERS)
def test_training_with_padding(no_dense_mask, family, side):
    inputs = batch(side)
    assert_train_alike(
        pair(AutoModelForCausalLM, family, DECODERS[family]), inputs["attention_mask"] > 0, **inputs
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", DECODERS)
@exhaustive_except(family=["llama", "mistral", "gemma4_text"])
def test_generation(no_dense_mask, family, cache):
    models = pair(AutoModelForCausalLM, family, DECODERS[family])
    assert_generate_alike(models, **batch("left"), cache_implementation=cache)
    assert_generate_alike(models, input_ids=torch.randint(3, 99, (1, 3)), cache_implementation=cache)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_generation_plans_its_steps_once(family, is_padded):
    model = pair(AutoModelForCausalLM, family, DECODERS[family])[0].eval()
    inputs = batch("left", 33) if is_padded else {"input_ids": torch.randint(3, 99, (1, 33))}
    counts = []
    for tokens in (2, 12):  # the first has the prefill and one step
        with counted_plans() as count:
            model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
        counts.append(count())
    assert counts[0] == (2, 2) and counts[1] == (0, 0)


def test_other_patterns_and_given_masks_are_dense():
    models, inputs = pair(AutoModelForCausalLM, "llama4_text", CHUNKED), batch("left")
    assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    assert_generate_alike(models, **inputs)
    mask = torch.randn(3, 1, 24, 24)
    assert_train_alike(
        pair(AutoModel, "llama", GROUPED), ..., input_ids=inputs["input_ids"], attention_mask=mask
    )


@pytest.mark.parametrize(
    "pattern", ["causal", "sliding_window_causal", "bidirectional", "bidirectional_sliding_window"]
)
@pytest.mark.parametrize("packed", [False, True])
@quick
def test_a_model_that_computes_with_the_mask_gets_the_dense_one(pattern, packed):
    create = getattr(transformers.masking_utils, f"create_{pattern}_mask")
    options = {"attention_mask": batch("left")["attention_mask"]}
    if packed:
        options = {"attention_mask": None, "position_ids": torch.arange(72).view(3, 24) % 7}
    ours, eager = (
        create(
            AutoConfig.for_model("mistral", sliding_window=5, attn_implementation=name),
            torch.ones(3, 24, 1),
            **options,
            **{"cache" if "cache" in inspect.signature(create).parameters else "past_key_values": None},
        )
        for name in ("fused_softmax", "eager")
    )
    assert isinstance(ours, BandMask) and torch.equal(ours[:, 0], eager[:, 0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@exhaustive
def test_a_compiled_model(cache):
    ours, eager = pair(AutoModelForCausalLM, "gemma2", DECODERS["gemma2"])
    torch.compiler.reset()
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    assert_generate_alike((ours, eager), **batch("left"), cache_implementation=cache)


@on(*ONE_GPU)
@torch.no_grad()
@exhaustive
def test_a_static_cache_on_a_gpu(backend):
    models, inputs = pair(AutoModelForCausalLM, "llama", GROUPED), batch("left", 40)
    tokens, is_token = (x.to(backend.device) for x in inputs.values())

    def logits(model, dtype):
        model, cache = (
            copy.deepcopy(model).to(backend.device, dtype),
            transformers.StaticCache(model.config, 64),
        )
        steps = [
            model(tokens[:, a:b], is_token[:, :b], past_key_values=cache) for a, b in ((0, 39), (39, 40))
        ]
        return torch.cat([step.logits for step in steps], 1)[is_token > 0]

    assert_accurate(
        logits(models[0], torch.bfloat16), logits(models[1], torch.float32), logits(models[1], torch.bfloat16)
    )


def test_a_compiled_model_trains():
    models, inputs = pair(AutoModel, "llama", GROUPED), batch("right")
    models[0].forward = torch.compile(models[0].forward, fullgraph=True, backend="aot_eager")
    assert_train_alike(models, inputs["attention_mask"] > 0, **inputs, use_cache=False)


def test_an_unknown_tensor_is_refused_by_name_and_a_tokenizers_is_not():
    model, inputs = pair(AutoModel, "llama", GROUPED)[0], batch("left")
    assert torch.equal(model(**inputs, token_type_ids=inputs["input_ids"] * 0)[0], model(**inputs)[0])
    with pytest.raises(NotImplementedError, match="the tensor key_weights"):
        model(**inputs, key_weights=torch.ones(3))
