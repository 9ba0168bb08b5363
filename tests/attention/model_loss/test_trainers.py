"""`Trainer` and TRL's `SFTTrainer` train and evaluate a patched model as they do the plain one."""

import peft
import pytest
import torch
import torch.nn.functional as F
import trl
from packaging.version import Version

from attention.api.model_loss import rules
from benchmarks.memory import peak_bytes
from benchmarks.trainers import TRAINERS, make_trainer, step
from benchmarks.workload import OURS, PYTORCH, Setting
from fused_softmax.reference import relative_error
from tests.attention.model_loss.steps import BATCH, own_and_patched, sharp_model
from tests.attention.transformers.families import tiny_batch
from tests.support import assert_accurate, exhaustive

STEPS = 3
ARGUMENTS = dict(
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,  # the rows have different numbers of labels, so a mean of means is wrong
    max_steps=STEPS,
    logging_steps=1,
    optim="sgd",
    learning_rate=0.1,
    max_grad_norm=0,  # clipping would hide a gradient that is twice as large
)
LORA_TARGETS = {"all weights": None, "lora": ["q_proj"], "lora on the head": ["q_proj", "lm_head"]}
TRL_HAS_ITS_OWN_LOSS = Version(trl.__version__) >= Version("1.15")


@pytest.fixture
def fused_losses(monkeypatch):
    """A list that has an element for each call of `linear_cross_entropy`."""
    calls, function = [], rules.linear_cross_entropy

    def counted(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    monkeypatch.setattr(rules, "linear_cross_entropy", counted)
    return calls


def trained(name, model, folder, targets=None, **options):
    """Returns the weights' change, and each figure that the trainer logs at each step."""
    if targets:
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    trainer = make_trainer(name, model, BATCH, folder, **ARGUMENTS | options)
    trainer.train()
    logs = trainer.state.log_history[:STEPS]
    figures = logs[0].keys() & {"loss", "entropy", "mean_token_accuracy", "aux_loss"}
    update = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    return update, {figure: [log[figure] for log in logs] for figure in figures}


def assert_train_alike(own, patched, tolerance):
    (own_update, own_figures), (update, figures) = own, patched
    assert own_update.any() and relative_error(update, own_update) < tolerance
    assert "loss" in figures
    for name, expected in own_figures.items():
        assert figures[name] == pytest.approx(expected, rel=tolerance), name


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("trains", LORA_TARGETS)
@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_that_accumulates(name, trains, tmp_path, fused_losses):
    has_own_loss = name == "SFTTrainer" and TRL_HAS_ITS_OWN_LOSS
    models = own_and_patched("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    if has_own_loss and trains == "lora on the head":
        for model in models:
            with pytest.raises(ValueError, match="adapter to `lm_head` is not supported"):
                trained(name, model, tmp_path, LORA_TARGETS[trains])
        return
    assert_train_alike(*(trained(name, model, tmp_path, LORA_TARGETS[trains]) for model in models), 1e-5)
    assert len(fused_losses) == (0 if has_own_loss else 2 * STEPS)


def test_a_trainer_with_mixed_precision(tmp_path, fused_losses):
    def update(model, bf16):
        # A small rate, or each step would magnify the rounding errors of the one before.
        return trained("Trainer", model, tmp_path, bf16=bf16, learning_rate=1e-3)[0]

    exact = update(sharp_model("granite"), bf16=False)
    own, patched = (update(model, bf16=True) for model in own_and_patched("granite"))
    assert_accurate(patched, exact, own)
    assert len(fused_losses) == 2 * STEPS


def test_a_trainer_that_smooths_the_labels_keeps_its_loss(tmp_path, fused_losses):
    results = [trained("Trainer", model, tmp_path, label_smoothing_factor=0.1) for model in own_and_patched()]
    assert_train_alike(*results, 1e-5)
    assert not fused_losses  # it gives the model no labels


def test_a_trainers_metrics_get_the_logits(tmp_path, fused_losses):
    def evaluated(model):
        trainer = make_trainer("Trainer", model, BATCH, tmp_path, per_device_eval_batch_size=2)
        trainer.compute_metrics = lambda outputs: {"spread": outputs.predictions.std()}
        metrics = trainer.evaluate()
        return metrics["eval_loss"], metrics["eval_spread"]

    own, patched = map(evaluated, own_and_patched("gemma2", final_logit_softcapping=3.0))
    assert patched == pytest.approx(own, rel=1e-5) and len(fused_losses) == 2


@torch.no_grad()
def test_accuracy_and_entropy_by_rows_never_hold_the_logits(monkeypatch):
    """A trainer that logs them from `output.logits`, as TRL's did until 1.14, reads them in this way."""
    classes, batch = 2**14, tiny_batch("llama", rows=32, length=17)
    monkeypatch.setattr(rules, "_BLOCK_LOGITS", 16 * classes)
    results = []

    def measure(logits):
        shifted = logits[..., :-1, :].contiguous()
        parts = shifted.reshape(-1, classes).split(16)
        entropy = torch.cat([torch.special.entr(F.softmax(part, -1)).sum(-1) for part in parts])
        results.append((entropy, shifted.argmax(dim=-1)))

    own, lazy = (model(**batch).logits for model in own_and_patched(vocab_size=classes, num_hidden_layers=1))
    measure(own)
    assert peak_bytes(lambda: measure(lazy), torch.device("cpu")) < own.nbytes / 4
    torch.testing.assert_close(*results)


@exhaustive
def test_the_benchmark_shows_the_memory_that_is_saved():
    setting = Setting(torch.device("cpu"), torch.float32)
    peaks = step("Trainer", True, 1024, 64, setting).measure(setting)["peak_mib"]
    assert 4 * peaks[OURS] < peaks[PYTORCH]
