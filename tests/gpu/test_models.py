"""transformers' models and mods on CUDA tensors: what they ask of the host, and which kernels they get."""

import copy

import pytest
import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers import AutoModel, AutoModelForCausalLM

from attention import flash_attn_func, patch_flash_attn, patch_loss, reference
from attention.api.transformers.band_mask import Band, BandMask
from tests.attention.transformers.models import (
    CHUNKED,
    GROUPED,
    assert_generate_alike,
    assert_train_alike,
    batch,
    pair,
)
from tests.support import assert_accurate, assert_as_promised, exhaustive, exhaustive_except, no_host_sync

DOCUMENTS = (9, 1, 14)
TOKENS = sum(DOCUMENTS)

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this needs two GPUs")


class Models:
    """Our model on the GPU, and `eager` on the CPU to judge it by."""

    def __init__(self, family="llama", options=GROUPED, implementation="fused_softmax"):
        ours, eager = pair(AutoModel, family, options, implementation)
        self.ours = ours.to("cuda", torch.bfloat16).requires_grad_(False)
        self._plain = eager.bfloat16()
        self._exact = copy.deepcopy(self._plain).double()

    def spread(self):
        """Moves the second layer to the second GPU, and its inputs in each call, as a `device_map` does."""

        def send(layer, *inputs):
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cuda:1"), inputs)

        self.ours.layers[1].to("cuda:1").register_forward_pre_hook(send, with_kwargs=True)
        self.ours.norm.to("cuda:1")

    def check(self, result, tokens, lengths=(TOKENS,)):
        """`tokens` are sequences of these `lengths`, which must not see each other."""
        exact, plain = (
            torch.cat([model(part)[0] for part in tokens.cpu().split(lengths, 1)], 1)
            for model in (self._exact, self._plain)
        )
        assert_accurate(result, exact, plain)


@pytest.fixture
def models():
    return Models()


@pytest.fixture
def tokens():
    return torch.randint(3, 99, (1, TOKENS)).cuda()


def captured(function):
    """Returns a CUDA graph of the call, and the tensor that its replay writes."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def options_of(launches):
    """The optional tensors and the mods of the attention kernels that ran."""
    variants = [spec.variant for spec, _ in launches if hasattr(spec, "variant")]
    assert variants
    names = {name for variant in variants for name, _ in variant.optional}
    return names | {"mask_mod" for variant in variants if variant.mask_mod}


def packing(tokens):
    """What transformers' collator gives for the documents."""
    examples = [{"input_ids": part[0].tolist()} for part in tokens.cpu().split(DOCUMENTS, 1)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(examples)
    return {name: batch[name].cuda() for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")}


def test_a_plain_call_has_no_host_sync(models, tokens):
    with no_host_sync():
        result = models.ours(tokens, use_cache=True)[0]
    models.check(result, tokens)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_plain_call_is_captured_with_the_plain_kernel(models, tokens, launches, use_cache):
    graph, result = captured(lambda: models.ours(tokens, use_cache=use_cache)[0])
    tokens.copy_(tokens.flip(1))
    graph.replay()
    models.check(result, tokens)
    assert options_of(launches) == set()


@pytest.mark.parametrize("use_cache", [True, False])
@exhaustive_except(use_cache=True)
def test_a_graph_follows_the_positions_that_it_is_replayed_with(models, tokens, use_cache):
    positions = torch.arange(TOKENS)[None].cuda()
    graph, result = captured(lambda: models.ours(tokens, position_ids=positions, use_cache=use_cache)[0])
    positions.copy_(packing(tokens)["position_ids"])
    graph.replay()
    models.check(result, tokens, DOCUMENTS)


def test_a_mask_of_ones_gets_the_plain_kernel(models, tokens, launches):
    models.check(models.ours(tokens, torch.ones_like(tokens))[0], tokens)
    assert options_of(launches) == set()


@exhaustive
def test_a_mask_of_ones_goes_with_cumulative_lengths(models, tokens, launches):
    inputs = dict(attention_mask=torch.ones_like(tokens), **packing(tokens))
    models.check(models.ours(tokens, **inputs)[0], tokens, DOCUMENTS)
    assert options_of(launches) == {"cu_seqlens_q", "cu_seqlens_k"}
    graph, result = captured(lambda: models.ours(tokens, **inputs)[0])
    graph.replay()
    models.check(result, tokens, DOCUMENTS)


@needs_two_gpus
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_band_moves_between_devices(mode):
    with mode():
        padding, lengths = torch.rand(2, 1, 1, 7).cuda() < 0.7, torch.tensor([5, 7], dtype=torch.int32).cuda()
        mask = BandMask((2, 1, 3, 7), torch.float32, torch.empty(0).cuda(), Band(2, 0), padding, lengths)
        for moved in (mask.to("cuda:1"), mask.to("cuda:1", non_blocking=True), mask.cuda(1), mask.cpu()):
            assert isinstance(moved, BandMask) and moved.device != mask.device
            assert moved.padding.device == moved.lengths.device == moved.device
            assert torch.equal(moved.dense().cpu(), mask.dense().cpu())


@needs_two_gpus
def test_a_layer_on_another_device_gets_the_band(models, tokens, launches):
    models.spread()
    models.check(models.ours(tokens)[0], tokens)
    assert options_of(launches) == set()


@needs_two_gpus
@pytest.mark.parametrize(
    ("family", "options"), [("llama", GROUPED), ("llama4_text", CHUNKED)], ids=["band", "dense"]
)
@exhaustive
def test_a_layer_on_another_device_keeps_documents_apart(tokens, family, options):
    models, lengths = Models(family, options), (16, 3, 5)  # Llama 4's chunks of 8 count from the row's start
    positions = torch.cat([torch.arange(length) for length in lengths])[None].cuda()
    models.spread()
    models.check(models.ours(tokens, position_ids=positions, use_cache=True)[0], tokens, lengths)


def test_a_mod_takes_a_cpu_scalar_without_a_copy_from_the_host():
    q, k, v = torch.randn(3, 1, 40, 1, 64, dtype=torch.bfloat16)
    on_gpu, offset = [x.cuda() for x in (q, k, v)], torch.tensor(3)

    def keeps(batch, head, query, key):
        return key <= query + offset

    graph, result = captured(lambda: flash_attn_func(*on_gpu, mask_mod=keeps))
    graph.replay()
    exact, plain = (
        reference.attention(q, k, v, mask_mod=keeps, dtype=to)[0] for to in (torch.float64, q.dtype)
    )
    assert_accurate(result, exact, plain)


@exhaustive
def test_a_cpu_scalar_gets_its_gradient():
    q, k, v = torch.randn(3, 1, 40, 1, 64)
    slope = torch.tensor(0.1, requires_grad=True)

    def tilted(score, batch, head, query, key):
        return score - slope * (query - key).abs()

    ours = flash_attn_func(q.cuda(), k.cuda(), v.cuda(), score_mod=tilted)
    exact, plain = (
        reference.attention(q, k, v, score_mod=tilted, dtype=to)[0] for to in (torch.float64, q.dtype)
    )
    assert_as_promised(
        *(torch.autograd.grad(out.square().sum(), slope)[0] for out in (ours, exact, plain)), factor=3
    )


@pytest.mark.parametrize("name", ["flash_attention_2", "flash_attention_3"])
def test_flash_attention_by_name_on_packed_sequences(name, tokens):
    with patch_flash_attn():
        models = Models(implementation=name)
        positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None].cuda()
        models.check(models.ours(tokens, position_ids=positions)[0], tokens, DOCUMENTS)


@pytest.mark.parametrize("name", ["flash_attention_2", "flash_attention_3"])
@exhaustive
def test_flash_attention_by_name_trains_and_generates_with_padding(name):
    with patch_flash_attn():
        models = [model.cuda() for model in pair(AutoModelForCausalLM, "llama", GROUPED, name)]
        padded = {key: tensor.cuda() for key, tensor in batch("left").items()}
        assert_train_alike(models, padded["attention_mask"].bool(), **padded)
        assert_generate_alike(models, **padded)


@pytest.mark.parametrize("inputs_on", ["cuda:0", pytest.param("cuda:1", marks=[needs_two_gpus, exhaustive])])
def test_a_patched_loss_needs_no_sync(inputs_on):
    """A `device_map` moves the logits to the inputs' GPU, and mixed precision converts them."""

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm_head = torch.nn.Linear(16, 90)

        def get_output_embeddings(self):
            return self.lm_head

        def forward(self, hidden, labels):
            logits = (self.lm_head(hidden) / 2).tanh().to(labels.device)
            return torch.nn.functional.cross_entropy(logits, labels), logits

    def step(model, hidden, labels):
        loss, logits = model(hidden, labels)
        assert logits.double().device == loss.device == labels.device
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    own, hidden, labels = Head(), torch.randn(7, 16), torch.randint(90, (7,))
    patched = copy.deepcopy(own).cuda()
    patch_loss(patched)
    on_gpu = hidden.cuda(), labels.to(inputs_on)
    with no_host_sync():
        results = step(patched, *on_gpu)
    torch.testing.assert_close([each.cpu() for each in results], list(step(own, hidden, labels)))
