"""A step of `Trainer` and of TRL's `SFTTrainer`: ours is with `patch_loss`, and PyTorch's without."""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from torch import Tensor

from attention import patch_loss
from benchmarks.workload import PYTORCH, Call, Entry, Setting, Workload

TRAINERS = ("Trainer", "SFTTrainer")
_CLASSES = 128256  # Llama 3's
_LENGTH = 256  # short, so that attention takes little of the time
_HEAD_DIM = 64


def make_trainer(name: str, model: Any, batch: dict[str, Tensor], folder: Path, **options: Any) -> Any:
    """Returns one of `TRAINERS` for the rows of `batch`. `options` are its training arguments."""
    columns = batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
    dataset = datasets.Dataset.from_dict({key: x.tolist() for key, x in columns.items()})
    shared = dict(
        train_dataset=dataset, eval_dataset=dataset, data_collator=transformers.default_data_collator
    )
    options = {
        "output_dir": str(folder),
        "use_cpu": model.device.type == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "bf16": False,  # TRL has it on by default
    } | options
    if name == "Trainer":
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), **shared)
    else:
        # TRL wants a tokenizer even for rows that are tokens already.
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<bos>": 1, "<eos>": 2}))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
        )
        config = trl.SFTConfig(**options, loss_type="nll", dataset_kwargs={"skip_prepare_dataset": True})
        trainer = trl.SFTTrainer(model, config, processing_class=tokenizer, **shared)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def steps(setting: Setting) -> Iterator[Entry]:
    if setting.dtype != (torch.bfloat16 if setting.on_gpu else torch.float32):
        return  # one dtype, since a step on the CPU takes seconds
    tokens, features = (8192, 1024) if setting.on_gpu else (2048, 64)
    size = f"{tokens} tokens x {features} features x {_CLASSES} classes"
    for name in TRAINERS:
        title = f"{name} of TRL {trl.__version__}" if name == "SFTTrainer" else name
        for has_lora in (False, True):
            build = partial(step, name, has_lora, tokens, features, setting)
            yield Entry(f"{title}, {'LoRA' if has_lora else 'all weights'}", size, build)


def step(name: str, has_lora: bool, tokens: int, features: int, setting: Setting) -> Workload:
    """The model is a Llama of two layers."""
    config = transformers.LlamaConfig(
        vocab_size=_CLASSES,
        hidden_size=features,
        intermediate_size=4 * features,
        num_attention_heads=features // _HEAD_DIM,
        num_hidden_layers=2,
        pad_token_id=0,  # the tokenizer's
    )
    plain = transformers.LlamaForCausalLM(config).to(setting.device, setting.dtype)
    flops = (4 if has_lora else 6) * tokens * plain.lm_head.weight.numel()  # nearly all are the head's
    if has_lora:
        plain = peft.get_peft_model(plain, peft.LoraConfig(task_type="CAUSAL_LM"))
    patched = copy.deepcopy(plain)
    patch_loss(patched)
    rows = torch.randint(_CLASSES, (tokens // _LENGTH, _LENGTH))
    ours, pytorch = (_one_step(name, model, rows) for model in (patched, plain))
    return Workload(ours, {PYTORCH: pytorch}, flops=flops, rounds=1, reports_memory=True)


def _one_step(name: str, model: Any, rows: Tensor) -> Call:
    """Returns a call that gives a step's loss. The optimizer has no state, and leaves the weights alone."""
    trainer = make_trainer(
        name,
        model,
        {"input_ids": rows, "labels": rows},
        Path(tempfile.gettempdir()),  # nothing is saved
        max_steps=1,
        per_device_train_batch_size=len(rows),
        optim="sgd",
        learning_rate=0.0,
    )
    return lambda: torch.tensor([trainer.train().training_loss])
