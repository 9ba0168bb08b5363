"""Inkling 2 gives each query a sink of its own, beside a position bias."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from attention.api.transformers.forward import attend
from tests.attention.transformers.families import tiny_config
from tests.attention.transformers.models import (
    assert_agree,
    assert_generate_alike,
    assert_train_alike,
    batch,
    twins,
)
from tests.support import exhaustive, exhaustive_except

FAMILIES = ["inkling2_text", "inkling2_loop_text"]


def inkling_pair(family):
    return twins(AutoModelForCausalLM.from_config, tiny_config(family))


@pytest.mark.parametrize("family", FAMILIES)
@exhaustive_except(family="inkling2_text")
def test_training_with_padding(family):
    models = inkling_pair(family)
    for side in ("left", "right"):
        inputs = batch(side)
        assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    for sinks in zip(*(sink_weights(model) for model in models), strict=True):
        assert_agree(*(weight.grad for weight in sinks))


def sink_weights(model):
    weights = [weight for name, weight in model.named_parameters() if "sink_proj" in name]
    assert weights
    return weights


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
@exhaustive
def test_generation(family, cache):
    assert_generate_alike(inkling_pair(family), **batch("left"), cache_implementation=cache)


@exhaustive
def test_packed_sequences():
    sequences = [{"input_ids": torch.randint(3, 99, (length,)).tolist()} for length in (13, 1, 18)]
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(sequences)
    del inputs["labels"]
    assert_train_alike(inkling_pair("inkling2_text"), ..., **inputs, use_cache=False)


@exhaustive
def test_the_sinks_of_several_packed_rows_stay_with_their_queries():
    (q, k, v), sinks = torch.randn(3, 2, 4, 9, 16), torch.randn(2, 4, 9, 1)
    rows = torch.tensor([0, 9, 18])
    out, _ = attend(None, q, k, v, None, sinks=sinks, is_causal=False, cu_seq_lens_q=rows, cu_seq_lens_k=rows)
    weights = torch.cat([q @ k.mT / 4, sinks], -1).double().softmax(-1)[..., :-1]
    assert_agree(out, (weights @ v.double()).transpose(1, 2))
