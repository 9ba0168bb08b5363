"""The benchmark's whole models, at tiny sizes. No test here asserts a speed."""

import pytest
import torch
import transformers

from benchmarks import model_workloads as models
from benchmarks.workload import check_sides
from tests.support import exhaustive_except

SIZES = dict(hidden_size=128, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
LLAMA = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=1, **SIZES)
JOBS = {
    "bert": models.bert(transformers.BertConfig(vocab_size=50, **SIZES), 2, 70),
    "vit": models.vit(transformers.ViTConfig(image_size=144, **SIZES), 2),
    "prefill": models.prefill(LLAMA, 70),
    "generation": models.generation(LLAMA, 70, is_static=False),
    "static generation": models.generation(LLAMA, 70, is_static=True),
}


@exhaustive_except(name="generation")
@pytest.mark.parametrize("name", JOBS)
def test_a_model_runs_our_attention_and_a_wrong_one_would_be_noticed(name):
    ours = models.with_ours(JOBS[name], torch.float32)
    result = ours.run()
    expected = models.with_sdpa(JOBS[name], torch.float32).run()
    check_sides({"ours": lambda: result}, expected, torch.float32)
    for _ in range(20):  # more than a static cache has room for
        ours.run()
    assert 0 < float(ours.remarks()["In attention"].rstrip("%")) < 100

    def zeros(module, query, *arguments, **options):
        return torch.zeros_like(query).transpose(1, 2), None

    models.ALL_ATTENTION_FUNCTIONS["fused_softmax"] = zeros  # the next run takes it out again
    wrong = models.with_ours(JOBS[name], torch.float32).run()
    with pytest.raises(ArithmeticError, match="our result is wrong"):
        check_sides({"ours": lambda: wrong}, expected, torch.float32)
