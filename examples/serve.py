"""Continuous batching over a Hugging Face model: one attention call in each layer serves a whole step.

A step mixes chunks of new prompts with one token for each request that is generating. Requests take pages
of one cache as they grow, and return them when they end.
"""

import argparse
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from attention import flash_attn_with_kvcache
from benchmarks.machine import default_device, describe
from fused_softmax import sample

PAGE = 16  # tokens per page
STEP_TOKENS = 48  # per step
RUNNING = 3  # requests at a time
TOP_P = 0.9
PROMPTS = [
    "Explain how a rainbow forms.",
    "Name three prime numbers.",
    "Write one sentence about the sea, one about the desert, and one about a forest in winter.",
    "What is the capital of France?",
    "Give me a tip for sleeping well.",
]


@dataclass
class Request:
    tokens: list[int]
    limit: int  # of all its tokens
    temperature: float  # 0 takes the best token
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def paged_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: Any, **given: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    k_cache, v_cache = given["pool"][module.layer_idx]
    out = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, softmax_scale=given["scaling"], causal=True, **given["step"]
    )
    return out[None], None


class Engine:
    def __init__(self, model: Any, longest: int) -> None:
        config = model.config
        self.model = model
        self.table_width = -(-longest // PAGE)
        self.free = list(range(RUNNING * self.table_width))
        shape = config.num_hidden_layers, 2, len(self.free), PAGE, config.num_key_value_heads, config.head_dim
        self.pool = torch.empty(shape, dtype=model.dtype, device=model.device)

    def serve(self, requests: list[Request], end: int) -> None:
        waiting = deque(requests)
        running = list[Request]()
        while waiting or running:
            while waiting and len(running) < RUNNING:
                running.append(waiting.popleft())
            for request in self.step(running):
                if request.tokens[-1] == end or len(request.tokens) == request.limit:
                    self.free += request.pages
                    running = [other for other in running if other is not request]

    @torch.inference_mode()
    def step(self, running: list[Request]) -> list[Request]:
        """Returns the requests that got a token. One that the step has no room for is an empty sequence."""
        counts: list[int] = []
        for request in running:
            counts.append(min(len(request.tokens) - request.cached, STEP_TOKENS - sum(counts)))
            while len(request.pages) * PAGE < request.cached + counts[-1]:
                request.pages.append(self.free.pop())
        spans = [
            range(request.cached, request.cached + n) for request, n in zip(running, counts, strict=True)
        ]
        edges = self._tensor([0, *accumulate(counts)])
        step = dict(cu_seqlens_q=edges, cu_seqlens_k_new=edges, max_seqlen_q=max(counts))
        step["cache_seqlens"] = self._tensor([request.cached for request in running])
        step["page_table"] = self._tensor(
            [r.pages + [0] * (self.table_width - len(r.pages)) for r in running]
        )
        logits = self.model(
            self._tensor([[r.tokens[at] for r, span in zip(running, spans, strict=True) for at in span]]),
            position_ids=self._tensor([[at for span in spans for at in span]]),
            logits_to_keep=edges[1:] - 1,
            use_cache=False,
            pool=self.pool,
            step=step,
        ).logits
        temperatures = torch.tensor([request.temperature for request in running], device=logits.device)
        tokens = sample(logits[0], temperature=temperatures, top_p=TOP_P).tolist()
        answered = []
        for request, count, token in zip(running, counts, tokens, strict=True):
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(token)
                answered.append(request)
        return answered

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.serve", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one like Llama")
    parser.add_argument("--tokens", type=int, default=32, help="the limit per answer")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0, it samples with top-p")
    options = parser.parse_args()
    device = default_device()
    print(describe(device))

    # In float32, so that no rounding changes a token.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    greedy = dict(max_new_tokens=options.tokens, do_sample=False)
    expected = [model.generate(torch.tensor([ids], device=device), **greedy)[0].tolist() for ids in prompts]

    AttentionInterface.register("paged", paged_attention)
    model.set_attn_implementation("paged")
    requests = [Request(list(ids), len(ids) + options.tokens, options.temperature) for ids in prompts]
    start = time.perf_counter()
    Engine(model, max(request.limit for request in requests)).serve(requests, tokenizer.eos_token_id)
    seconds = time.perf_counter() - start
    for prompt, ids, request in zip(PROMPTS, prompts, requests, strict=True):
        print(f"\n{prompt}\n{tokenizer.decode(request.tokens[len(ids) :], skip_special_tokens=True)}")
    print(f"\nServing took {seconds:.1f} s, with any compiling")
    if options.temperature == 0:
        if [request.tokens for request in requests] != expected:
            raise SystemExit("The tokens differ from transformers' own")
        print("The tokens equal transformers' own")


if __name__ == "__main__":
    main()
