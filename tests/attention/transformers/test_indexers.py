"""Models whose indexer chooses each query's keys match `eager`, on the sparse kernels."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from attention import reference
from attention.api.transformers.forward import attend
from attention.api.transformers.selection import selection_mask
from tests.attention.transformers.families import FAMILIES, tiny_config
from tests.attention.transformers.models import (
    assert_agree,
    assert_generate_alike,
    assert_train_alike,
    batch,
    twins,
)
from tests.support import GPUS, exhaustive, exhaustive_except, on, quick

ROPE = {"rope_type": "default", "rope_theta": 10000.0}
QWEN = {"indexer_budget": 8, "indexer_compress_ratio": 2}
# With these, a query keeps about 8 of its 24 keys.
INDEXED = {
    "axk2": {},
    "deepseek_v32": {},
    "dots3_note": {},
    "glm5_next": {"index_kpool": 2},
    "glm_moe_dsa": {},
    "hy_v4": {},
    "hy_v4_vl": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    "kolibri1_1": {"index_pool_size": 16, "index_compression": 2}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2}
    | {"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 2},
    "mistral_large4": {},
    "qwen4": QWEN,
    "qwen4_exp": {},
    "qwen4_moe": QWEN,
}
USUAL = ["deepseek_v32", "kolibri1_1", "minimax_m3_vl_text"]  # they pass indices, a mask alone, and blocks


def indexed_pair(family, **options):
    auto = AutoModelForCausalLM if family in FAMILIES else AutoModelForImageTextToText
    return twins(auto.from_config, tiny_config(family, **INDEXED[family] | options))


def sparse_kernels(launches):
    """The names of the sparse kernels' specs."""
    specs = [spec for spec, _ in launches if hasattr(spec, "variant") and spec.variant.is_sparse]
    return {type(spec).__name__ for spec in specs}


@pytest.fixture
def no_selection_mask(monkeypatch):
    """Nothing may make a mask of queries by keys from the indices."""
    monkeypatch.setattr("attention.api.transformers.selection._keeps", None)


@pytest.mark.parametrize("family", INDEXED)
@exhaustive_except(family=USUAL)
def test_training_with_padding(no_selection_mask, launches, family):
    models = indexed_pair(family)
    for side in ["left"] if family == "kolibri1_1" else ["left", "right"]:
        inputs = batch(side)
        assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    assert {"CpuDecode", "CpuBackward"} <= sparse_kernels(launches)


@pytest.mark.parametrize("family", USUAL)
@exhaustive
def test_a_long_prompt_that_keeps_most_keys_runs_dense(launches, family):
    inputs = batch("left", 70)
    most = {"deepseek_v32": {"index_topk": 40}, "minimax_m3_vl_text": {"index_topk_blocks": 9}}
    models = indexed_pair(family, **most.get(family, {"index_topk": 40, "index_pool_size": 64}))
    assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    assert launches and not sparse_kernels(launches)


@exhaustive
def test_deepseek_v4_which_puts_its_choice_in_a_dense_mask():
    models = twins(AutoModelForCausalLM.from_config, tiny_config("deepseek_v4", index_topk=2))
    assert "compressed_sparse_attention" in models[0].config.layer_types
    for side in ("left", "right"):
        inputs = batch(side)
        assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    assert_generate_alike(models, **batch("left"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", INDEXED)
@exhaustive_except(family=["deepseek_v32", "minimax_m3_vl_text"], cache="static")
def test_generation(no_selection_mask, launches, family, cache):
    models = indexed_pair(family)
    assert_generate_alike(models, **batch("left"), cache_implementation=cache)
    assert_generate_alike(models, input_ids=torch.randint(3, 99, (1, 3)), cache_implementation=cache)
    assert sparse_kernels(launches)


def test_right_padding_is_refused_where_the_indexer_would_misread_it():
    with pytest.raises(ValueError, match=r"kolibri1_1's indexer .* pad on the left"):
        indexed_pair("kolibri1_1")[0](**batch("right"))


# Qwen 4's linear attention refuses packed sequences, unless another package is installed.
@pytest.mark.parametrize("family", [family for family in INDEXED if not family.startswith("qwen4")])
@exhaustive_except(family="deepseek_v32")
def test_packed_sequences_with_checkpointing(no_selection_mask, launches, family):
    models = indexed_pair(family)
    models[0].gradient_checkpointing_enable()
    sequences = [{"input_ids": torch.randint(3, 99, (length,)).tolist()} for length in (13, 1, 18)]
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(sequences)
    del inputs["labels"]
    assert_train_alike(models, ..., **inputs, use_cache=False)
    assert "CpuBackward" in sparse_kernels(launches)


@pytest.mark.parametrize("family", USUAL)
@exhaustive
def test_a_compiled_model(launches, family):
    ours, eager = indexed_pair(family)
    torch.compiler.reset()
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    inputs = batch("left")
    with torch.no_grad():
        logits = (model.eval()(**inputs, use_cache=False).logits for model in (ours, eager))
        assert_agree(*(each[inputs["attention_mask"] > 0] for each in logits))
    assert sparse_kernels(launches)


def test_a_model_may_change_to_our_attention_and_back(launches):
    model, inputs = indexed_pair("minimax_m3_vl_text")[1], batch("left")
    logits = {}
    for name in ("fused_softmax", "sdpa"):
        launches.clear()
        model.set_attn_implementation(name)
        logits[name] = model(**inputs).logits[inputs["attention_mask"] > 0]
        assert bool(sparse_kernels(launches)) == (name == "fused_softmax")
    assert_agree(*logits.values())


@on(*GPUS)
@pytest.mark.parametrize("family", ["deepseek_v32", "minimax_m3_vl_text"])
@exhaustive
def test_training_on_a_gpu(backend, launches, family):
    """In float32, since with fewer bits the two models' indexers would choose different keys."""
    models = [model.to(backend.device) for model in indexed_pair(family)]
    inputs = {name: x[1:].to(backend.device) for name, x in batch("left", 14).items()}
    assert_train_alike(models, inputs["attention_mask"] > 0, **inputs)
    assert len(sparse_kernels(launches)) >= 2


def layer_call(queries, keys, chosen, kv_heads=4, index_heads=1):
    """Returns q, k, v and indices, as transformers lays them out. Some indices repeat, or name no key."""
    k, v = torch.randn(2, 2, kv_heads, keys, 16)
    indices = torch.randint(-2, keys + 2, (2, index_heads, queries, chosen))
    return torch.randn(2, 4, queries, 16), k, v, indices


def formula(q, k, v, indices, bias=0.0):
    keeps = transformers.masking_utils.build_selection_mask(indices, k.shape[2])
    mask = torch.where(keeps.repeat_interleave(4 // keeps.shape[1], 1), bias, -torch.inf)
    return reference.attention(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask=mask)[0]


@pytest.mark.parametrize(
    ("shapes", "is_sparse"),
    [
        (dict(queries=100, keys=200, chosen=40), False),
        (dict(queries=1, keys=100, chosen=40), True),
        (dict(queries=100, keys=1000, chosen=40), True),
        (dict(queries=100, keys=200, chosen=40, kv_heads=1), True),
        (dict(queries=5, keys=100, chosen=40, kv_heads=2, index_heads=2), True),
        pytest.param(
            dict(queries=5, keys=100, chosen=40, kv_heads=2, index_heads=4), False, marks=exhaustive
        ),
    ],
    ids=["prompt", "decode", "long", "grouped", "per KV head", "per head"],
)
def test_the_shapes_choose_the_kernel(launches, shapes, is_sparse):
    q, k, v, indices = layer_call(**shapes)
    out, _ = attend(None, q, k, v, selection_mask(indices, q, k.shape[2]), indices=indices)
    assert_agree(out, formula(q, k, v, indices))
    assert bool(sparse_kernels(launches)) == is_sparse


@exhaustive
def test_a_bias_a_further_mask_and_dropout_are_not_ignored():
    q, k, v, indices = layer_call(5, 30, 12, kv_heads=2, index_heads=2)
    bias, others = torch.randn(2, 4, 5, 30), torch.randint(30, (2, 1, 5, 20))
    expected = formula(q, k, v, indices, bias)
    assert_agree(attend(None, q, k, v, selection_mask(indices, q, 30), position_bias=bias)[0], expected)
    assert_agree(attend(None, q, k, v, bias, indices=indices)[0], expected)

    further = selection_mask(others, q, 30)
    expected = formula(q, k, v, indices, torch.where(further.keeps(), 0.0, -torch.inf))
    for mask in (further, further.keeps()):
        assert_agree(attend(None, q, k, v, mask, indices=indices)[0], expected)

    one_hot = torch.eye(30).expand(2, 2, 30, 30)  # so that the output is the probabilities
    weights, (dropped, _) = (
        formula(q, k, one_hot, indices),
        attend(None, q, k, one_hot, None, 0.5, indices=indices),
    )
    assert_agree(dropped, 2 * weights * (dropped > 0))
    assert 0.3 < dropped.count_nonzero() / weights.count_nonzero() < 0.7


@quick
def test_a_model_that_computes_with_the_mask_gets_the_dense_one():
    q, _, _, indices = layer_call(5, 30, 12, index_heads=2)
    config = transformers.AutoConfig.for_model("llama", attn_implementation="eager")
    for each in (indices, indices[:, 0]):
        eager = transformers.masking_utils.build_attention_mask_from_topk(config, each, q, 30)
        assert torch.equal(selection_mask(each, q, 30) + 0, eager)


@quick
def test_blocks_without_their_padding_are_refused():
    q, k, v, blocks = layer_call(5, 30, 2)
    with pytest.raises(NotImplementedError, match="block_indices came without the model's padding"):
        attend(None, q, k, v, None, block_indices=blocks, cache_position=torch.arange(25, 30))
