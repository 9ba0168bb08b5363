"""Models with our attention, against the same with `eager`."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from attention import register_transformers
from attention.api.transformers.band_mask import BandMask
from fused_softmax.reference import relative_error
from tests.support import ONE_GPU, assert_accurate, exhaustive, exhaustive_except, on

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
ENCODERS = {
    "bert": TINY | {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
    "modernbert": TINY | {"local_attention": 8, "global_attn_every_n_layers": 2},
}
SEQ2SEQ = {
    "t5": {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "dropout_rate": 0},
    "bart": {"vocab_size": 99, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0},
}


def pair(auto, family, options):
    config = AutoConfig.for_model(family, **options)
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name)
        for name in ("fused_softmax", "eager")
    )
    for name, weight in eager.named_parameters():
        if name.endswith("q_norm.weight") and family == "gemma4_text":  # it has no other scale for its scores
            weight.data /= len(weight) ** 0.5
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


@pytest.fixture
def no_dense_mask(monkeypatch):
    def attend(module, query, key, value, attention_mask, **options):
        assert isinstance(attention_mask, BandMask)
        return ours(module, query, key, value, attention_mask, **options)

    functions = transformers.AttentionInterface._global_mapping
    ours = functions["fused_softmax"]
    monkeypatch.setitem(functions, "fused_softmax", attend)
    monkeypatch.setattr(BandMask, "dense", None)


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


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_packed_sequences_with_checkpointing(no_dense_mask, family):
    models = pair(AutoModelForCausalLM, family, DECODERS[family])
    models[0].gradient_checkpointing_enable({"use_reentrant": family == "llama"})
    positions = torch.tensor([[*range(10), 0, *range(13)], [*range(24)]])
    assert_train_alike(
        models, ..., input_ids=torch.randint(99, (2, 24)), position_ids=positions, use_cache=False
    )


def test_packing_by_cumulative_lengths():
    ours, eager = pair(AutoModelForCausalLM, "llama", DECODERS["llama"])
    sequences = [{"input_ids": torch.randint(99, (length,)).tolist()} for length in (9, 20)]
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(sequences)
    assert_agree(
        ours(**inputs).logits, torch.cat([eager(torch.tensor([x["input_ids"]])).logits for x in sequences], 1)
    )


def test_packing_by_cumulative_lengths_with_padding():
    ours, eager = pair(AutoModel, "llama", GROUPED)
    tokens, edges = torch.randint(99, (1, 24)), torch.tensor([0, 9, 24], dtype=torch.int32)
    is_token = torch.arange(24)[None] != 12
    expected = [
        eager(*parts)[0] for parts in zip(tokens.split([9, 15], 1), is_token.split([9, 15], 1), strict=True)
    ]
    positions = torch.cat([torch.arange(9), torch.arange(15)])[None]
    result = ours(tokens, is_token, positions, cu_seq_lens_q=edges, cu_seq_lens_k=edges)[0]
    assert_agree(result[is_token], torch.cat(expected, 1)[is_token])


def test_positions_are_read_however_they_are_given():
    """Also after a call without them, which may have failed, and by a copy of the model."""
    ours, eager = pair(AutoModel, "llama", GROUPED)
    tokens, positions = torch.randint(99, (1, 24)), torch.arange(24)[None] % 8
    expected = eager(tokens.view(3, 8))[0].view(1, 24, -1)
    with pytest.raises(IndexError):
        ours(tokens + 99)
    assert_agree(ours.forward(tokens, position_ids=positions)[0], expected)
    assert_agree(ours(tokens, None, positions)[0], expected)
    assert_agree(pickle.loads(pickle.dumps(ours))(tokens, position_ids=positions)[0], expected)


def test_other_patterns_and_given_masks_are_dense():
    models, inputs = pair(AutoModelForCausalLM, "llama4_text", CHUNKED), batch("left")
    assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    assert_generate_alike(models, **inputs)
    mask = torch.randn(3, 1, 24, 24)
    assert_train_alike(
        pair(AutoModel, "llama", GROUPED), ..., input_ids=inputs["input_ids"], attention_mask=mask
    )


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


@pytest.mark.parametrize(
    "pattern", ["causal", "sliding_window_causal", "bidirectional", "bidirectional_sliding_window"]
)
@pytest.mark.parametrize("packed", [False, True])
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


def test_a_model_with_attention_code_of_its_own_is_still_right():
    inputs = batch("left")
    assert_train_alike(pair(AutoModel, "bloom", {"vocab_size": 99}), inputs["attention_mask"] > 0, **inputs)


def test_a_compiled_model_trains():
    models, inputs = pair(AutoModel, "llama", GROUPED), batch("right")
    models[0].forward = torch.compile(models[0].forward, fullgraph=True, backend="aot_eager")
    assert_train_alike(models, inputs["attention_mask"] > 0, **inputs, use_cache=False)


def test_weights_are_refused():
    with pytest.raises(NotImplementedError, match="output_attentions cannot be fused"):
        pair(AutoModel, "llama", GROUPED)[0](**batch("left"), output_attentions=True)


def pretrained(auto, name):
    models = [
        auto.from_pretrained(name, attn_implementation=each, dtype=torch.float32)
        for each in ("fused_softmax", "eager")
    ]
    tokenizer = AutoTokenizer.from_pretrained(
        name, padding_side="left" if auto is AutoModelForCausalLM else "right"
    )
    texts = [
        "The capital of France is",
        "translate English to German: The house is small, but it has a garden.",
    ]
    return models, tokenizer(texts, padding=True, return_tensors="pt")


@pytest.mark.parametrize(
    ("auto", "name"),
    [
        (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    ],
)
def test_real_weights_give_the_same_tokens(auto, name):
    models, inputs = pretrained(auto, name)
    assert_generate_alike(models, **inputs)


@torch.no_grad()
def test_real_bert_gives_the_same_outputs():
    models, inputs = pretrained(AutoModel, "google-bert/bert-base-uncased")
    assert_agree(*(model(**inputs)[0][inputs["attention_mask"] > 0] for model in models))


@pytest.mark.parametrize("family", [*DECODERS, "llama4_text"])
@pytest.mark.parametrize("compiled", [False, True])
@exhaustive_except(
    dict(compiled=False, family=["llama", "mistral", "gpt2", "llama4_text"]),
    dict(compiled=True, family="gemma2"),
)
def test_a_flattened_batch_keeps_its_documents_apart_with_a_cache(family, compiled):
    ours, eager = pair(AutoModelForCausalLM, family, DECODERS.get(family, CHUNKED))
    sequences = [{"input_ids": torch.randint(99, (length,)).tolist()} for length in (16, 1, 7)]
    sequences = (
        sequences[::2] if family == "llama4_text" else sequences
    )  # its chunks count from the row's start
    inputs = transformers.DataCollatorWithFlattening()(sequences)
    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    expected = torch.cat([eager(torch.tensor([x["input_ids"]])).logits for x in sequences], 1)
    assert_agree(ours(inputs["input_ids"], position_ids=inputs["position_ids"]).logits, expected)


@exhaustive
def test_compiled_layers_keep_documents_apart_under_a_dense_mask():
    ours, eager = pair(AutoModel, "llama4_text", CHUNKED)
    torch.compiler.reset()
    for layer in ours.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    tokens, positions = torch.randint(99, (1, 21)), torch.tensor([[*range(16), *range(3), *range(2)]])
    expected = torch.cat([eager(part)[0] for part in tokens.split([16, 3, 2], 1)], 1)
    assert_agree(ours(tokens, position_ids=positions)[0], expected)


@pytest.mark.parametrize(
    ("family", "options"), [("cohere2", GROUPED), ("llama4_text", CHUNKED)], ids=["band", "dense"]
)
def test_documents_are_apart_in_layers_that_keep_their_positions_from_attention(family, options):
    ours, eager = pair(AutoModel, family, options)
    tokens, positions = torch.randint(99, (1, 21)), torch.tensor([[*range(16), *range(3), *range(2)]])
    expected = torch.cat([eager(part)[0] for part in tokens.split([16, 3, 2], 1)], 1)
    assert_agree(ours(tokens, position_ids=positions)[0], expected)
    assert_agree(ours(tokens, None, positions)[0], expected)


def test_an_unknown_tensor_is_refused_by_name_and_a_tokenizers_is_not():
    model, inputs = pair(AutoModel, "llama", GROUPED)[0], batch("left")
    assert torch.equal(model(**inputs, token_type_ids=inputs["input_ids"] * 0)[0], model(**inputs)[0])
    with pytest.raises(NotImplementedError, match="the tensor key_weights"):
        model(**inputs, key_weights=torch.ones(3))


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
