"""`patch_loss` changes a model's memory, and nothing else."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from attention import patch_loss
from attention.api.model_loss.lazy import LazyLogits
from benchmarks.memory import peak_bytes
from fused_softmax.rows.plan import logit_blocks
from tests.attention.model_loss.steps import (
    BATCH,
    assert_same,
    gradients,
    is_patched,
    own_and_patched,
    sharp_model,
    step,
)
from tests.attention.transformers.families import tiny_batch
from tests.support import assert_accurate, exhaustive, exhaustive_except

TOKENS = BATCH["input_ids"]
ON_HEAD = dict(target_modules=["q_proj", "lm_head"])
ADAPTERS = {
    "lora": peft.LoraConfig(**ON_HEAD, lora_alpha=16, lora_dropout=0.1),
    "lora with a bias": peft.LoraConfig(**ON_HEAD, lora_bias=True),
    "dora": peft.LoraConfig(**ON_HEAD, use_dora=True),
    "loha": peft.LoHaConfig(**ON_HEAD),
    "ia3": peft.IA3Config(**ON_HEAD, feedforward_modules=[]),
    "saved head": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "frozen head": peft.LoraConfig(target_modules=["q_proj"]),
    "tied tokens": peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[20, 30]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def adapted(model, name):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(ADAPTERS[name]))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:  # many start as 0, and so hide the others' gradients
                parameter += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("patched_first", [True, False])
@pytest.mark.parametrize("name", ADAPTERS)
@exhaustive_except(dict(patched_first=True), dict(name="lora"))
def test_an_adapter(name, patched_first):
    own = sharp_model("phi", tie_word_embeddings=name == "tied tokens")  # its head has a bias
    patched = copy.deepcopy(own)
    if patched_first:
        patch_loss(patched)
        step(patched)
    own, patched = adapted(own, name), adapted(patched, name)
    if not patched_first:
        patch_loss(patched)
    assert_same(step(patched), step(own))
    assert is_patched(patched)


@pytest.mark.parametrize("adapter", [None, "lora"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@exhaustive_except(dtype=torch.bfloat16)
def test_16_bits_are_as_accurate_as_the_models_own(dtype, autocast, adapter):
    models = own_and_patched("gemma2", torch.float32 if autocast else dtype, tie_word_embeddings=False)
    if adapter:
        models = [adapted(model, adapter) for model in models]
    exact = step(copy.deepcopy(models[0]).double())
    with torch.autocast("cpu", dtype, enabled=autocast):
        own, patched = map(step, models)
        assert len({model(**BATCH).logits.dtype for model in models}) == 1
    assert patched.pop("loss").dtype == torch.float32
    for name in patched:
        assert_accurate(patched[name], exact[name], own[name], 3, name)


def test_a_float16_sum_does_not_overflow():
    own, patched = own_and_patched(dtype=torch.float16, num_hidden_layers=1)
    batch = tiny_batch("llama", length=12)
    batch = {name: x.repeat(500, 1) for name, x in batch.items()} | {"num_items_in_batch": 1}
    with torch.no_grad():
        expected = own(**batch).loss
        assert expected > torch.finfo(torch.float16).max
        torch.testing.assert_close(patched(**batch).loss, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "inputs",
    [{"shift_labels": BATCH["labels"]}, {"ignore_index": 20, "labels": TOKENS}],
    ids=["shift", "ignore"],
)
def test_the_arguments_of_the_loss(inputs):
    own, patched = own_and_patched()
    assert_same(step(patched, BATCH | inputs), step(own, BATCH | inputs))


def test_positional_labels_and_a_tuple_of_outputs():
    own, patched = own_and_patched()
    arguments = inspect.signature(own.forward).bind(**BATCH)
    arguments.apply_defaults()
    loss, logits, *_ = patched(*arguments.args, return_dict=False)
    torch.testing.assert_close(loss, own(**BATCH).loss)
    assert isinstance(logits, LazyLogits)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_gradient_checkpointing(use_reentrant):
    own, patched = own_and_patched()
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same(step(patched), step(own))


@exhaustive
def test_a_compiled_model():
    own, patched = own_and_patched("gemma2", num_hidden_layers=1, layer_types=["full_attention"])
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(patched, backend=counter)
    assert_same(step(compiled), step(own))
    graphs = len(counter.graphs)
    assert_same(step(compiled), step(own))
    assert is_patched(compiled)
    assert len(counter.graphs) == graphs
    assert any("softmax" in graph.code for graph in counter.graphs)  # so the layers are compiled
    whole = torch.compile(patched, backend="eager", fullgraph=True)
    torch.testing.assert_close(whole(TOKENS).logits, own(TOKENS).logits)


@exhaustive
def test_a_call_with_labels_is_not_one_graph():
    _, patched = own_and_patched(num_hidden_layers=1)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(patched, backend="eager", fullgraph=True)(**BATCH)


def test_a_head_that_is_offloaded():
    own, patched = own_and_patched()
    accelerate.cpu_offload(patched, "cpu")
    assert patched.lm_head.weight.is_meta
    with torch.inference_mode():
        actual, expected = patched(**BATCH), own(**BATCH)
        assert isinstance(actual.logits, LazyLogits)
        assert_same(*({"loss": each.loss, "logits": each.logits} for each in (actual, expected)))


def test_the_logits_are_never_held(monkeypatch):
    classes, rows = 2**14, 512
    monkeypatch.setattr(logit_blocks, "_BLOCK_LOGITS", 32 * classes)
    own, patched = own_and_patched(vocab_size=classes, hidden_size=8, num_hidden_layers=1)
    batch = tiny_batch("llama", rows=rows // 16, length=16)
    peaks = [peak_bytes(lambda m=m: step(m, batch), torch.device("cpu")) for m in (patched, own)]
    assert 2 * peaks[0] < rows * classes * 4 < peaks[1] / 2


def test_a_further_loss_of_the_logits_has_its_gradient():
    def with_z_loss(model):
        output = model(**BATCH)
        (output.loss + output.logits.square().mean()).backward()
        return {name: x.grad for name, x in model.named_parameters()}

    own, patched = own_and_patched("cohere")
    assert_same(with_z_loss(patched), with_z_loss(own))


@pytest.mark.parametrize(("family", "result"), [("llama", "logits"), ("llama", "loss"), ("gemma2", "loss")])
@exhaustive_except(family="llama")
def test_the_logits_and_the_loss_have_a_second_derivative(family, result):
    def with_penalty(model):
        first = torch.autograd.grad(
            model(**BATCH)[result].mean(), list(model.parameters()), create_graph=True
        )
        sum(each.square().sum() for each in first).backward()
        return {"all": gradients(model)}

    own, patched = own_and_patched(family, tie_word_embeddings=True)
    assert_same(with_penalty(patched), with_penalty(own))


def test_forward_mode_is_refused():
    _, patched = own_and_patched()
    embeddings = patched.get_input_embeddings()(TOKENS).detach()

    def loss(x):
        return patched(inputs_embeds=x, labels=TOKENS).loss

    with pytest.raises(NotImplementedError, match="patch_loss"):
        torch.func.jvp(loss, (embeddings,), (embeddings,))
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            loss(forward_ad.make_dual(embeddings, embeddings))


@pytest.mark.parametrize(
    "ask",
    [
        lambda logits: logits.retain_grad(),
        lambda logits: logits.register_hook(lambda grad: None if grad is None else grad.clamp(-0.01, 0.01)),
        lambda logits: logits.register_hook(lambda grad: torch.zeros(logits.shape)),
    ],
)
def test_the_gradient_of_the_logits_is_refused(ask):
    output = own_and_patched()[1](**BATCH)
    with pytest.raises(NotImplementedError, match="no gradient for the logits"):
        ask(output.logits)
        output.loss.backward()


@torch.no_grad()
def test_the_logits_outlast_a_change_to_the_hidden_states():
    own, patched = own_and_patched()
    output = patched(**BATCH, output_hidden_states=True)
    output.hidden_states[-1].zero_()
    assert torch.equal(output.logits, own(**BATCH).logits)


def test_a_batch_without_a_label():
    batch = BATCH | {"labels": torch.full_like(TOKENS, -100), "num_items_in_batch": 5}
    own, patched = own_and_patched()
    torch.testing.assert_close(step(patched, batch), step(own, batch))


def test_data_parallel_is_refused_until_every_handle_is_removed():
    model = sharp_model()
    for patch in [patch_loss(model), patch_loss(model)]:
        with pytest.raises(NotImplementedError, match="torchrun"):
            model._replicate_for_data_parallel()  # the rest of nn.DataParallel needs two GPUs
        patch.remove()
    assert model._replicate_for_data_parallel() is not model


def test_logits_cannot_be_read_after_the_optimizers_step():
    own, patched = own_and_patched()
    output = patched(**BATCH)
    output.loss.backward()
    assert torch.equal(output.logits, own(**BATCH).logits)
    torch.optim.AdamW(patched.parameters(), fused=True).step()
    for read in (torch.sum, lambda x: x.argmax(-1), lambda x: (x + x)[0].detach()):
        with pytest.raises(RuntimeError, match="before the optimizer's step"):
            read(output.logits)


def test_calls_without_labels_do_not_change():
    own, patched = (model.eval() for model in own_and_patched())
    step(patched)
    assert type(patched(TOKENS).logits) is torch.Tensor
    assert inspect.signature(patched.forward) == inspect.signature(own.forward)
    assert torch.equal(*(model.generate(TOKENS, max_new_tokens=2) for model in (own, patched)))


def test_another_thread_without_labels_gets_real_logits():
    _, patched = own_and_patched()
    both_inside = Barrier(2, timeout=60)

    def wait(*_):
        both_inside.wait()

    for module in (patched.model.norm, patched.lm_head):
        module.register_forward_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda inputs: patched(**inputs), [BATCH, {"input_ids": TOKENS}]))
    assert [type(output.logits) for output in outputs] == [LazyLogits, torch.Tensor]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_weights(duplicate):
    own, patched = own_and_patched()
    step(patched)
    twin = duplicate(patched)
    assert_same(step(twin), step(own))
    assert is_patched(twin)


def test_a_saved_model_is_the_plain_one(tmp_path):
    own, patched = own_and_patched()
    step(patched)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").train()
    assert_same(step(loaded), step(own))
    assert not is_patched(loaded)


@pytest.mark.parametrize("order", [1, -1])
def test_the_patch_lasts_until_every_handle_is_removed(order):
    model = sharp_model()
    own = step(model)
    first, second = [patch_loss(model), patch_loss(model)][::order]
    assert_same(step(model), own)
    first.remove()
    first.remove()
    assert is_patched(model)
    second.remove()
    assert not is_patched(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_patch_that_has_been_wrapped_can_be_removed():
    model = sharp_model()
    with patch_loss(model):
        model.forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
        assert is_patched(model)
    assert not is_patched(model)


def test_a_head_that_is_no_linear_layer_inside_is_refused():
    class Quantized(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    _, patched = own_and_patched()
    patched.lm_head.__class__ = Quantized
    with pytest.raises(NotImplementedError, match=r"its head, a Quantized, does not apply F\.linear"):
        patched(**BATCH)
    assert type(patched(TOKENS).logits) is torch.Tensor


def test_a_model_that_goes_round_its_head_is_refused():
    class Direct(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            return {"logits": F.linear(self.model(input_ids)[0], self.lm_head.weight)}

    model = Direct(sharp_model().config)
    with patch_loss(model), pytest.raises(NotImplementedError, match="without calling the module"):
        model(**BATCH)


def test_what_is_no_language_model_is_refused():
    with pytest.raises(TypeError, match="model is a Linear: pass a transformers model"):
        patch_loss(torch.nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match=r"LlamaModel .* takes no labels"):
        patch_loss(sharp_model().model)
