"""transformers' `flash_attention_2` and `flash_attention_3` on the CPU, against `eager`."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from attention import patch_flash_attn
from tests.attention.transformers.models import (
    DECODERS,
    TINY,
    assert_agree,
    assert_generate_alike,
    assert_train_alike,
    batch,
    pair,
)
from tests.support import exhaustive, exhaustive_except


@pytest.fixture(params=["flash_attention_2", "flash_attention_3"])
def name(request, patched, launches):
    yield request.param
    assert "CpuForward" in {spec.title for spec, _ in launches}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2"])
@exhaustive_except(family="mistral")
def test_training_and_generation(name, family):
    models = pair(AutoModelForCausalLM, family, DECODERS[family], name)
    padded = batch("right")
    assert_train_alike(models, padded["attention_mask"].bool(), **padded)
    assert_train_alike(models, ..., input_ids=padded["input_ids"])
    assert_generate_alike(models, **batch("left"))
    assert_generate_alike(models, input_ids=padded["input_ids"])


def test_packed_sequences_do_not_see_each_other(name):
    ours, eager = pair(AutoModel, "llama", DECODERS["llama"], name)
    documents = torch.randint(3, 99, (1, 24)).split([9, 1, 14], 1)
    expected = torch.cat([eager(document)[0] for document in documents], 1)
    for with_boundaries in (False, True):
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_boundaries)
        inputs = collate([{"input_ids": document[0].tolist()} for document in documents])
        del inputs["labels"]
        assert_agree(ours(**inputs)[0], expected)


@exhaustive
def test_an_encoder_with_local_layers(name):
    options = TINY | dict(local_attention=8, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2)
    padded = batch("right")
    assert_train_alike(
        pair(AutoModel, "modernbert", options, name), padded["attention_mask"].bool(), **padded
    )


@exhaustive
def test_continuous_batching(name):
    ours, eager = (model.eval() for model in pair(AutoModelForCausalLM, "llama", DECODERS["llama"], name))
    prompts = [torch.randint(3, 99, (length,)).tolist() for length in (50, 1, 9)]
    greedy = GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = ContinuousBatchingConfig(page_size=8, num_blocks=64, max_batch_tokens=32)
    results = ours.generate_batch(prompts, greedy, sizes, progress_bar=False)
    expected = [eager.generate(torch.tensor([ids]), greedy)[0, len(ids) :].tolist() for ids in prompts]
    assert [result.generated_tokens for result in results.values()] == expected


def test_the_checks_follow_the_patch():
    from transformers import modeling_flash_attention_utils as loading

    def answers():
        checks = [transformers.utils.is_flash_attn_2_available, loading.is_flash_attn_3_available]
        checks.append(loading.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]["general_availability_check"])
        return {transformers.utils.is_flash_attn_greater_or_equal("2.8"), *(check() for check in checks)}

    assert answers() == {False}
    with patch_flash_attn():
        assert answers() == {True}
    assert answers() == {False}
