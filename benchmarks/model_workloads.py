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
from benchmarks.workload import OURS, PYTORCH, Call, Entry, Setting, Workload
from fused_softmax.runtime.targets import native_cpu

_LAYERS = 4  # layers are all alike, so a few give the whole model's ratio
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


class ModelSide:
    """A call of one side's model, which notes the share of its time that is spent in attention."""

    def __init__(self, model: Any, start: Callable[[Any], Call]) -> None:
        self._name = model.config._attn_implementation
        self._attend = ALL_ATTENTION_FUNCTIONS[self._name]
        self._run = start(model)
        self._attention_seconds = 0.0
        self.shares: list[float] = []

    def __call__(self) -> Tensor:
        self._attention_seconds = 0.0
        ALL_ATTENTION_FUNCTIONS[self._name] = self._timed_attention
        try:
            start = time.perf_counter()
            with torch.no_grad():
                result = self._run()
            self.shares.append(self._attention_seconds / (time.perf_counter() - start))
        finally:
            del ALL_ATTENTION_FUNCTIONS[self._name]  # which uncovers the registered function
        return result

    def _timed_attention(self, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = self._attend(*arguments, **options)
        self._attention_seconds += time.perf_counter() - start
        return result


@dataclass(frozen=True)
class ModelWorkload:
    ours: ModelSide
    pytorch: ModelSide
    flops: float = 0
    bytes: float = 0

    def measure(self, setting: Setting) -> dict[str, Any]:
        workload = Workload(self.ours, {PYTORCH: self.pytorch}, flops=self.flops, bytes=self.bytes)
        record = workload.measure(setting)
        sides = {OURS: self.ours, PYTORCH: self.pytorch}
        return record | {"in_attention": {name: statistics.median(x.shares) for name, x in sides.items()}}


def models(setting: Setting) -> Iterator[Entry]:
    if setting.dtype != torch.float32 and native_cpu().matmul_instructions(setting.dtype) == "fma":
        return  # without bfloat16 instructions, PyTorch's linear layers would take nearly all the time
    few = {"num_hidden_layers": _LAYERS}
    bert_base = transformers.BertConfig(**few)
    yield Entry("BERT-base", f"{_LAYERS} layers, 2 x 512 tokens", partial(bert, bert_base, 2, 512, setting))
    for batch, pixels in ((8, 224), (2, 384)):
        vit_base = transformers.ViTConfig(**few, image_size=pixels)
        size = f"{_LAYERS} layers, {batch} images of {pixels} pixels"
        yield Entry("ViT-B/16", size, partial(vit, vit_base, batch, setting))
    short = transformers.LlamaConfig(**_SMOLLM2_135M | few)
    size = f"{_LAYERS} layers, {_CONTEXT} tokens"
    yield Entry("SmolLM2-135M, prefill", size, partial(prefill, short, _CONTEXT, setting))
    whole = transformers.LlamaConfig(**_SMOLLM2_135M)  # a few layers would stay in the processor's cache
    size = f"{whole.num_hidden_layers} layers, {_NEW_TOKENS} tokens after {_CONTEXT}"
    for name, is_static in (("generation", False), ("generation with a static cache", True)):
        yield Entry(f"SmolLM2-135M, {name}", size, partial(generation, whole, _CONTEXT, is_static, setting))


def bert(config: Any, batch: int, length: int, setting: Setting) -> ModelWorkload:
    model = transformers.BertModel(config, add_pooling_layer=False)
    tokens = torch.randint(config.vocab_size, (batch, length))
    sides = _sides(model, setting, lambda own: lambda: own(tokens).last_hidden_state)
    return ModelWorkload(*sides, flops=batch * _flops(model, length, keys_per_query=length))


def vit(config: Any, batch: int, setting: Setting) -> ModelWorkload:
    model = transformers.ViTModel(config, add_pooling_layer=False)
    images = setting.randn(batch, config.num_channels, config.image_size, config.image_size)
    length = (config.image_size // config.patch_size) ** 2 + 1
    sides = _sides(model, setting, lambda own: lambda: own(images).last_hidden_state)
    return ModelWorkload(*sides, flops=batch * _flops(model, length, keys_per_query=length))


def prefill(config: Any, length: int, setting: Setting) -> ModelWorkload:
    """As in `generate`, it fills a cache and computes only the last token's logits."""
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(config.vocab_size, (1, length))
    sides = _sides(model, setting, lambda own: lambda: own(tokens, logits_to_keep=1).logits)
    return ModelWorkload(*sides, flops=_flops(model, length, keys_per_query=length / 2))


def generation(config: Any, context: int, is_static: bool, setting: Setting) -> ModelWorkload:
    """`generate`, from a random cache. Each call continues the last, so every step has a new length."""
    model = transformers.LlamaForCausalLM(config)
    cached = setting.randn(
        config.num_hidden_layers, 2, 1, config.num_key_value_heads, context, config.head_dim
    )
    prompt = torch.randint(config.vocab_size, (1, context + 1))
    options = dict(min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, do_sample=False)

    def filled_cache() -> Any:
        if is_static:
            cache = transformers.StaticCache(config, context + _ROOM)
        else:
            cache = transformers.DynamicCache(config=config)
        for layer, (keys, values) in enumerate(cached):
            cache.update(keys, values, layer)
        return cache

    def start(own: Any) -> Call:
        cache = filled_cache()
        tokens = prompt

        def generate() -> Tensor:
            nonlocal cache, tokens
            if tokens.shape[1] + _NEW_TOKENS > context + _ROOM:
                cache = filled_cache()
                tokens = prompt
            out = own.generate(
                tokens, cache=cache, output_logits=True, return_dict_in_generate=True, **options
            )
            tokens = out.sequences
            return out.logits[0]  # after it, a near tie may give the two sides different tokens

        return generate

    sides = _sides(model, setting, start)
    return ModelWorkload(
        *sides, bytes=_NEW_TOKENS * (cached.nbytes + sum(x.nbytes for x in model.parameters()))
    )


def _sides(model: Any, setting: Setting, start: Callable[[Any], Call]) -> tuple[ModelSide, ModelSide]:
    """Returns our side and PyTorch's, with shared weights. `start` makes a side's call from its model."""
    register_transformers()
    model.to(setting.dtype).eval().set_attn_implementation("sdpa")
    ours = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    ours.set_attn_implementation("fused_softmax")
    return ModelSide(ours, start), ModelSide(model, start)


def _flops(model: Any, length: int, keys_per_query: float) -> float:
    """Returns the FLOPs of the layers' products for one sequence."""
    weights = sum(x.weight.numel() for x in model.base_model.modules() if isinstance(x, torch.nn.Linear))
    attention = 4 * model.config.num_hidden_layers * model.config.hidden_size * keys_per_query
    return length * (2 * weights + attention)
