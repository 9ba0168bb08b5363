"""`output_attentions=True` gives `eager`'s weights, and gradients flow through them."""

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    Pix2StructVisionConfig,
    Pix2StructVisionModel,
)

from tests.attention.transformers.models import DECODERS, GROUPED, assert_agree, batch, pair, twins
from tests.attention.transformers.test_other_models import ENCODERS, SAM, SEQ2SEQ
from tests.support import exhaustive


def assert_same_weights_and_gradients(models, kinds=("attentions",), **inputs):
    results = []
    for model in models:
        outputs = model.train()(**inputs, output_attentions=True)
        weights = torch.cat([layer.flatten() for kind in kinds for layer in outputs[kind]])
        (outputs[0].sin().mean() + (5 * weights).sin().mean()).backward()
        grads = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
        results.append((outputs[0], weights, grads))
    for sides in zip(*results, strict=True):
        assert_agree(*sides)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2", "bert"])
@exhaustive
def test_with_padding(family):
    """Every query sees some key. `eager` spreads the weight of one that does not over all the keys."""
    inputs = dict(
        input_ids=torch.randint(3, 99, (2, 24)), attention_mask=torch.arange(48).view(2, 24) % 5 != 2
    )
    assert_same_weights_and_gradients(pair(AutoModel, family, (DECODERS | ENCODERS)[family]), **inputs)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_under_checkpointing_also_where_the_keyword_never_reaches_attention(family):
    models, tokens = pair(AutoModel, family, DECODERS[family]), torch.randint(3, 99, (2, 24))
    models[0].gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_weights_and_gradients(models, input_ids=tokens, use_cache=False)
    models[0](tokens, use_cache=False)[0].sum().backward()


def test_no_weights_are_computed_unless_they_are_asked_for(launches):
    pair(AutoModel, "llama", GROUPED)[0](torch.randint(3, 99, (2, 24)), output_hidden_states=True)
    assert [type(spec).__name__ for spec, _ in launches] == ["CpuForward"] * 2


@exhaustive
def test_packed_sequences():
    inputs = dict(input_ids=torch.randint(99, (1, 24)), position_ids=torch.arange(24)[None] % 10)
    assert_same_weights_and_gradients(pair(AutoModel, "llama", GROUPED), **inputs, use_cache=False)


@exhaustive
def test_cross_attention_and_a_position_bias():
    assert_same_weights_and_gradients(
        pair(AutoModelForSeq2SeqLM, "t5", SEQ2SEQ["t5"]),
        ("encoder_attentions", "decoder_attentions", "cross_attentions"),
        **batch("right"),
        decoder_input_ids=torch.randint(3, 99, (3, 19)),
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@exhaustive
def test_generation(cache):
    options = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, cache_implementation=cache)
    options |= dict(output_attentions=True, return_dict_in_generate=True, inputs=torch.randint(3, 99, (2, 9)))
    ours, eager = (
        torch.cat([layer.flatten() for step in model.eval().generate(**options).attentions for layer in step])
        for model in pair(AutoModelForCausalLM, "mistral", DECODERS["mistral"])
    )
    assert_agree(ours, eager)


@exhaustive
def test_a_compiled_model():
    models = pair(AutoModel, "gpt2", DECODERS["gpt2"])
    models[0](**batch("right"), output_attentions=True)  # transformers cannot install its hooks in a graph
    torch.compiler.reset()
    models[0].forward = torch.compile(models[0].forward, fullgraph=True, backend="aot_eager")
    assert_same_weights_and_gradients(models, **batch("right"), use_cache=False)


@exhaustive
def test_a_model_with_its_own_table_of_attention_classes():
    pixels = torch.randn(1, 3, 32, 32)
    ours, eager = (
        model.eval()(pixel_values=pixels, output_attentions=True) for model in pair(AutoModel, "sam", SAM)
    )
    for kind in ("vision_attentions", "mask_decoder_attentions"):
        assert_agree(*(torch.cat([x.flatten() for x in outputs[kind]]) for outputs in (ours, eager)))


@exhaustive
def test_a_model_that_has_no_hooks_and_keeps_the_keyword_to_itself():
    sizes = dict(hidden_size=32, patch_embed_hidden_size=8, d_ff=8, d_kv=16, num_attention_heads=2)
    config, patches = Pix2StructVisionConfig(**sizes, num_hidden_layers=2), torch.rand(2, 9, 10)
    models = twins(Pix2StructVisionModel._from_config, config)
    assert_agree(*(torch.stack(model.eval()(patches, output_attentions=True).attentions) for model in models))
