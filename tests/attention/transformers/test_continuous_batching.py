"""transformers' `generate_batch` on our kernels, against `generate` with `eager`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from tests.attention.transformers.models import DECODERS, pair
from tests.support import exhaustive_except


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "gemma4_text"])
@exhaustive_except(family=["llama", "mistral", "gpt_oss", "gemma4_text"])
def test_generate_batch(family, launches):
    options = DECODERS[family] | {"num_kv_shared_layers": 0}  # transformers' paged cache cannot share
    ours, eager = (model.eval() for model in pair(AutoModelForCausalLM, family, options))
    prompts = [torch.randint(3, 99, (length,)).tolist() for length in (50, 1, 9, 23)]
    greedy = GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = ContinuousBatchingConfig(page_size=8, num_blocks=64, max_batch_tokens=32)
    results = ours.generate_batch(prompts, greedy, sizes, progress_bar=False)
    expected = [eager.generate(torch.tensor([ids]), greedy)[0, len(ids) :].tolist() for ids in prompts]
    assert [result.generated_tokens for result in results.values()] == expected
    kernels = {spec.title for spec, _ in launches}
    assert {"CpuForward", "CpuDecode"} <= kernels and ("CpuAppend" in kernels) == (family == "llama")
