"""Models with real weights give `eager`'s results."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tests.attention.transformers.models import assert_agree, assert_generate_alike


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
