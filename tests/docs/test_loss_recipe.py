"""The recipe in docs/losses.md gives a transformers model's own loss and gradients, or refuses the model."""

import copy

import peft
import pytest
import torch
import transformers

from fused_softmax.reference import relative_error
from tests.docs.pages import snippets
from tests.support import ROOT, assert_accurate, exhaustive_except

CLASSES = 1001
SIZES = dict(
    vocab_size=CLASSES,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    initializer_range=0.3,  # so that the logits are large enough for a cap to matter
)
OPTIONS = {
    "Cohere": dict(logit_scale=0.25),
    "Granite": dict(logits_scaling=8.0),
    "Mixtral": dict(output_router_logits=True, router_aux_loss_coef=0.5, num_local_experts=4),
    "Gemma2": dict(final_logit_softcapping=3.0),
    "Gemma3": dict(final_logit_softcapping=None),
}

RECIPE = {}
exec(next(code for code in snippets(ROOT / "docs/losses.md") if "def fuse_loss" in code), RECIPE)


def own_and_fused(family="Llama", dtype=torch.float32):
    kind = getattr(transformers, f"{family}ForCausalLM")
    own = kind(kind.config_class(**SIZES, **OPTIONS.get(family, {}))).to(dtype).train()
    fused = copy.deepcopy(own)
    RECIPE["fuse_loss"](fused)
    return own, fused


def batch(rows=4, length=12):
    """The rows have different numbers of labels, so that a mean of means is not the mean."""
    tokens = torch.randint(3, CLASSES, (rows, length))
    is_token = torch.arange(length) < length - 2 * torch.arange(rows)[:, None]
    return dict(input_ids=tokens, attention_mask=is_token.long(), labels=tokens.where(is_token, -100))


def step(model, inputs):
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss} | {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert expected[name].any() and relative_error(actual[name], expected[name]) < 1e-5, name


@pytest.mark.parametrize("family", sorted({*RECIPE["PLAIN_MODELS"], *OPTIONS}))
@exhaustive_except(family=["Cohere", "Granite", "Mixtral"])
def test_every_model_that_it_accepts(family):
    own, fused = own_and_fused(family)
    widths, inputs = [], batch()
    fused.lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))
    assert_same(step(fused, inputs), step(own, inputs))
    assert widths == [1]


def test_labels_that_are_shifted_already():
    own, fused = own_and_fused()
    inputs = batch() | {"shift_labels": batch()["labels"]}
    assert_same(step(fused, inputs), step(own, inputs))


@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["q_proj", "lm_head"], lora_alpha=16),
        dict(target_modules=["q_proj", "lm_head"], use_dora=True),
        dict(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        dict(target_modules=["q_proj"]),
    ],
    ids=["lora", "dora", "saved", "frozen"],
)
def test_an_adapter(options):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    own, fused = map(adapted, own_and_fused())
    inputs = batch()
    assert_same(step(fused, inputs), step(own, inputs))


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_trainer_that_accumulates(family, tmp_path):
    rows = [
        dict(zip(inputs, row, strict=True))
        for inputs in [batch()]
        for row in zip(*inputs.values(), strict=True)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,  # clipping would hide a gradient that is twice as large
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )

    def train(model):
        before = copy.deepcopy(model.state_dict())
        loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        return loss, torch.cat([(x - before[name]).flatten() for name, x in model.state_dict().items()])

    (own_loss, own_update), (loss, update) = map(train, own_and_fused(family))
    assert loss == pytest.approx(own_loss, rel=1e-6)
    assert own_update.any() and relative_error(update, own_update) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@exhaustive_except(dtype=torch.float16)
def test_a_16_bit_model_has_a_finite_float32_loss(dtype):
    own, fused = own_and_fused(dtype=dtype)
    tokens = torch.randint(3, CLASSES, (400, 25))  # their losses add up to more than float16 holds
    inputs = dict(input_ids=tokens, labels=tokens, num_items_in_batch=tokens.numel())
    exact = step(copy.deepcopy(own).double(), inputs)
    actual, plain = step(fused, inputs), step(own, inputs)
    assert exact["loss"] * tokens.numel() > torch.finfo(torch.float16).max
    torch.testing.assert_close(actual["loss"], plain["loss"], rtol=1e-5, atol=0)
    for name in exact.keys() - {"loss"}:
        assert_accurate(actual[name], exact[name], plain[name], 3, name)


def test_evaluation_and_generation_keep_their_logits():
    own, fused = own_and_fused()
    inputs = batch()
    assert torch.equal(fused(inputs["input_ids"]).logits, own(inputs["input_ids"]).logits)
    assert torch.equal(fused.eval()(**inputs).logits, own.eval()(**inputs).logits)
    assert torch.equal(*(model.generate(inputs["input_ids"], max_new_tokens=2) for model in (own, fused)))


def test_a_copy_trains_its_own_weights():
    own, fused = own_and_fused()
    inputs = batch()
    assert_same(step(copy.deepcopy(fused), inputs), step(own, inputs))


def test_an_unknown_model_is_refused():
    with pytest.raises(ValueError, match="the loss of Cohere2ForCausalLM is unknown"):
        own_and_fused("Cohere2")
