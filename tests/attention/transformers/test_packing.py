"""Documents that are packed into one row stay apart, however the model is told of them."""

import pickle

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

from tests.attention.transformers.models import (
    CHUNKED,
    DECODERS,
    GROUPED,
    assert_agree,
    assert_train_alike,
    pair,
)
from tests.support import exhaustive, exhaustive_except, quick_for


@pytest.mark.parametrize("family", ["llama", "mistral", pytest.param("gemma2", marks=exhaustive)])
@quick_for(family="llama")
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


@torch.no_grad()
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
