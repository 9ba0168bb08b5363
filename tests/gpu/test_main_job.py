"""The quickstart, the examples, and a pretrained model's training step and generation, on a GPU."""

import importlib
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import attention
from examples import quickstart
from fused_softmax import linear_cross_entropy
from fused_softmax.runtime.targets import target_of
from fused_softmax.tools.timing import median_seconds
from tests import fake_gpu
from tests.support import ROOT, assert_accurate, exhaustive

pytestmark = exhaustive

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30


def model_with(implementation, dtype=torch.bfloat16):
    """Without the kernels that transformers would download for a CUDA model."""
    attention.register_transformers()
    options = dict(dtype=dtype, attn_implementation=implementation, use_kernels=False)
    return AutoModelForCausalLM.from_pretrained(MODEL, **options).cuda()


def eager_models():
    """The one that counts as exact, and the one whose error sets the bound."""
    return model_with("eager", torch.float32), model_with("eager")


def programs_in(launches):
    return Counter(spec.program.removeprefix("attention.kernels.").partition(":")[0] for spec, _ in launches)


def family():
    return "sm90" if target_of(torch.device("cuda")).has_wgmma else "sm80"


def test_the_quickstart(monkeypatch, capsys):
    if fake_gpu.IS_ACTIVE:  # it is slow, and PyTorch's CPU build has no FlashAttention to compare with
        monkeypatch.setattr(quickstart, "median_seconds", partial(median_seconds, rounds=1))
        monkeypatch.setattr(quickstart, "flash_attention_2", pytorchs_attention)
    quickstart.main()  # exits if an error is beyond the promise
    printed = capsys.readouterr().out
    assert f"Running on {target_of(torch.device('cuda'))}" in printed and "torch.bfloat16" in printed


def pytorchs_attention(q, k, v, causal):
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2)


@pytest.mark.parametrize("name", ["custom_kernel", "tiled_attention", "hopper_attention"])
def test_the_kernel_examples(name, capsys):
    importlib.import_module(f"examples.{name}").main()
    assert "match" in capsys.readouterr().out


def test_a_training_step_has_eagers_loss_and_gradients(launches):
    text = AutoTokenizer.from_pretrained(MODEL)((ROOT / "LICENSE").read_text(), return_tensors="pt")
    tokens = text.input_ids[:, :136].cuda()  # more than one tile

    def our_loss(model):
        hidden = model.base_model(tokens, use_cache=False).last_hidden_state
        return linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:], dtype=torch.float32)

    def own_loss(model):
        return model(tokens, labels=tokens, use_cache=False).loss

    def loss_and_gradients(model, loss_of):
        loss = loss_of(model.train())
        loss.backward()
        projections = [weight.grad.flatten() for name, weight in model.named_parameters() if "attn" in name]
        return loss.bfloat16(), torch.cat(projections), model.lm_head.weight.grad

    model = model_with("fused_softmax")
    loss, attention_gradients, head_gradient = loss_and_gradients(model, our_loss)
    exact, plain = (loss_and_gradients(eager, own_loss) for eager in eager_models())
    assert_accurate(loss, exact[0], plain[0], what="the loss")
    assert_accurate(attention_gradients, exact[1], plain[1], factor=3, what="attention's gradients")
    assert_accurate(head_gradient, exact[2], plain[2], factor=3, what="the head's gradient")
    programs = programs_in(launches)
    assert programs[f"{family()}.forward"] == programs[f"{family()}.backward"] == LAYERS

    torch.optim.AdamW(model.parameters(), lr=1e-4).step()
    with torch.no_grad():
        assert own_loss(model) < loss


def test_generation_from_a_padded_batch_has_eagers_logits(launches):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = ["The capital of France is", "Counting up from one, we get one, two, three, four,"]
    inputs, steps = tokenizer(prompts, padding=True, return_tensors="pt").to("cuda"), 6
    options = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    out = model_with("fused_softmax").generate(
        **inputs, min_new_tokens=steps, max_new_tokens=steps, **options
    )

    # Eager attention sees the same tokens all at once.
    is_token = F.pad(inputs.attention_mask, (0, steps - 1), value=1)
    positions = (is_token.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        exact, plain = (
            eager(out.sequences[:, :-1], is_token, positions).logits[:, -steps:] for eager in eager_models()
        )
    assert_accurate(torch.stack(out.logits, 1), exact, plain)
    assert [tokenizer.decode(token) for token in out.sequences[:, -steps]] == [" Paris", " five"]
    programs = programs_in(launches)
    assert programs[f"{family()}.forward"] + programs["sm80.decode"] == LAYERS * steps
