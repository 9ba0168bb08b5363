"""Whole models of transformers on the CPU, with our attention beside `sdpa`. Their weights are random."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attention import register_transformers
from benchmarks.contest import Contest
from benchmarks.side_process import Prepared
from benchmarks.workload import OURS, PYTORCH, Call, Entry, Setting
from fused_softmax.runtime.targets import native_cpu

SIDES = {OURS: f"{__name__}:with_ours", PYTORCH: f"{__name__}:with_sdpa"}

_LAYERS = 4  # layers are all alike, so a few give the whole model's ratio
_ROUNDS = 7
_CONTEXT = 4096
_NEW_TOKENS = 8
_ROOM = 128  # the tokens after which generation starts again: more than the checks and rounds take
_SMOLLM2_135M = dict(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)


@dataclass(frozen=True)
class Job:
    """A model, and what it is to do. `start` draws the inputs for a model, and returns the call to time."""

    model_class: Any
    config: Any
    start: Callable[[Any], Call]


def models(setting: Setting) -> Iterator[Entry]:
    if setting.dtype != torch.float32 and native_cpu().matmul_instructions(setting.dtype) == "fma":
        return  # without bfloat16 instructions, PyTorch's linear layers would take nearly all the time

    def entry(name: str, size: str, job: Job, **work: Any) -> Entry:
        size = f"{job.config.num_hidden_layers} layers, {size}"
        return Entry(name, size, partial(Contest, job, setting.dtype, SIDES, rounds=_ROUNDS, **work))

    few = {"num_hidden_layers": _LAYERS}
    job = bert(transformers.BertConfig(**few), 2, 512)
    yield entry("BERT-base", "2 x 512 tokens", job, flops=2 * _flops(job, 512, keys_per_query=512))

    for batch, pixels in ((8, 224), (2, 384)):
        job = vit(transformers.ViTConfig(**few, image_size=pixels), batch)
        length = (pixels // job.config.patch_size) ** 2 + 1
        flops = batch * _flops(job, length, keys_per_query=length)
        yield entry("ViT-B/16", f"{batch} x {length} tokens", job, flops=flops)

    job = prefill(transformers.LlamaConfig(**_SMOLLM2_135M | few), _CONTEXT)
    flops = _flops(job, _CONTEXT, keys_per_query=_CONTEXT / 2)
    yield entry("SmolLM2-135M, prefill", f"{_CONTEXT} tokens", job, flops=flops)

    whole = transformers.LlamaConfig(**_SMOLLM2_135M)  # a few layers would stay in the processor's cache
    cached = 2 * whole.num_hidden_layers * whole.num_key_value_heads * _CONTEXT * whole.head_dim
    for name, is_static in (("generation", False), ("generation with a static cache", True)):
        job = generation(whole, _CONTEXT, is_static)
        read = _NEW_TOKENS * (cached + _on_meta(job).num_parameters()) * setting.dtype.itemsize
        yield entry(f"SmolLM2-135M, {name}", f"{_NEW_TOKENS} tokens after {_CONTEXT}", job, bytes=read)


def bert(config: Any, batch: int, length: int) -> Job:
    return Job(transformers.BertModel, config, partial(_encode_text, batch, length))


def vit(config: Any, batch: int) -> Job:
    return Job(transformers.ViTModel, config, partial(_encode_images, batch))


def prefill(config: Any, length: int) -> Job:
    return Job(transformers.LlamaForCausalLM, config, partial(_prefill, length))


def generation(config: Any, context: int, is_static: bool) -> Job:
    return Job(transformers.LlamaForCausalLM, config, partial(_Generation, context, is_static))


def with_ours(job: Job, dtype: torch.dtype) -> Prepared:
    register_transformers()
    return _prepared(job, dtype, "fused_softmax")


def with_sdpa(job: Job, dtype: torch.dtype) -> Prepared:
    return _prepared(job, dtype, "sdpa")


def _prepared(job: Job, dtype: torch.dtype, implementation: str) -> Prepared:
    torch.manual_seed(0)  # so that both sides draw the same weights and inputs
    model = job.model_class(copy.deepcopy(job.config)).to(dtype).eval()
    model.set_attn_implementation(implementation)
    run = _TimingAttention(job.start(model), implementation)
    return Prepared(run, remarks=lambda: {"In attention": f"{statistics.median(run.shares):.1%}"})


class _TimingAttention:
    """A model's call, which notes the share of its time that is spent in attention."""

    def __init__(self, call: Call, implementation: str) -> None:
        self._call = call
        self._implementation = implementation
        self._attend = ALL_ATTENTION_FUNCTIONS[implementation]
        self._attention_seconds = 0.0
        self.shares: list[float] = []

    def __call__(self) -> Tensor:
        self._attention_seconds = 0.0
        ALL_ATTENTION_FUNCTIONS[self._implementation] = self._timed_attention
        try:
            start = time.perf_counter()
            with torch.no_grad():
                result = self._call()
            self.shares.append(self._attention_seconds / (time.perf_counter() - start))
        finally:
            del ALL_ATTENTION_FUNCTIONS[self._implementation]  # which uncovers the registered function
        return result

    def _timed_attention(self, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = self._attend(*arguments, **options)
        self._attention_seconds += time.perf_counter() - start
        return result


def _encode_text(batch: int, length: int, model: Any) -> Call:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return lambda: model(tokens).last_hidden_state


def _encode_images(batch: int, model: Any) -> Call:
    config = model.config
    images = torch.randn(batch, config.num_channels, config.image_size, config.image_size, dtype=model.dtype)
    return lambda: model(images).last_hidden_state


def _prefill(length: int, model: Any) -> Call:
    """As in `generate`, the call fills a cache and computes only the last token's logits."""
    tokens = torch.randint(model.config.vocab_size, (1, length))
    return lambda: model(tokens, logits_to_keep=1).logits


class _Generation:
    """`generate`, from a random cache. Each call continues the last, so every step has a new length."""

    _tokens: Tensor
    _cache: Any

    def __init__(self, context: int, is_static: bool, model: Any) -> None:
        self._context = context
        self._is_static = is_static
        self._model = model
        self._restart()

    def __call__(self) -> Tensor:
        if self._tokens.shape[1] + _NEW_TOKENS > self._context + _ROOM:
            self._restart()
        out = self._model.generate(
            self._tokens,
            cache=self._cache,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        self._tokens = out.sequences
        return out.logits[0]  # after it, a near tie may give the two sides different tokens

    def _restart(self) -> None:
        config = self._model.config
        self._tokens = torch.randint(config.vocab_size, (1, self._context + 1))
        if self._is_static:
            self._cache = transformers.StaticCache(config, self._context + _ROOM)
        else:
            self._cache = transformers.DynamicCache(config=config)
        shape = (1, config.num_key_value_heads, self._context, config.head_dim)
        for layer in range(config.num_hidden_layers):
            keys, values = torch.randn(2, *shape, dtype=self._model.dtype)
            self._cache.update(keys, values, layer)


def _flops(job: Job, length: int, keys_per_query: float) -> float:
    """Returns the FLOPs of the layers' products for one sequence."""
    modules = _on_meta(job).base_model.named_modules()
    weights = sum(
        x.weight.numel() for name, x in modules if "layer" in name and isinstance(x, torch.nn.Linear)
    )
    attention = 4 * job.config.num_hidden_layers * job.config.hidden_size * keys_per_query
    return length * (2 * weights + attention)


def _on_meta(job: Job) -> Any:
    with torch.device("meta"):
        return job.model_class(job.config)
