"""A patched model trains as the plain one does under DDP and both versions of FSDP, with Gloo."""

import copy
import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from attention import patch_loss
from attention.api.model_loss.formula import Formula
from tests.attention.model_loss.steps import BATCH, assert_same, own_and_patched
from tests.support import in_a_group


def sharded(units_of, model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, *units_of(model), model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
    return model


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp that looks for unused parameters": functools.partial(
        DistributedDataParallel, find_unused_parameters=True
    ),
    "fsdp2": functools.partial(sharded, lambda model: []),
    "fsdp2 of the head": functools.partial(sharded, lambda model: [model.lm_head]),
    "fsdp2 of the norm and the head": functools.partial(
        sharded, lambda model: [[model.model.norm, model.lm_head]]
    ),
    "fsdp2 of tied weights": functools.partial(
        sharded, lambda model: [[model.model.embed_tokens, model.model.norm, model.lm_head]]
    ),
    "fsdp2 that converts": functools.partial(
        sharded,
        lambda model: [model.lm_head],
        mp_policy=MixedPrecisionPolicy(torch.float64, None, torch.float32),
    ),
    "fsdp1": fsdp1,
    "fsdp1 of each linear layer": functools.partial(
        fsdp1, auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]), use_orig_params=True
    ),
}


def train(model, rank):
    """Returns the losses of two steps, and this rank's last gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    results = {}
    for index in range(2):
        optimizer.zero_grad()
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(Formula, "values")  # so nothing can compute the logits
            output = model(**{name: x.chunk(2)[rank] for name, x in BATCH.items()})
            output.loss.backward()
        optimizer.step()
        results[f"loss {index}"] = output.loss
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            results[name] = getattr(parameter.grad, "to_local", parameter.grad.clone)()
    return results


def trains_alike(name, rank, ranks):
    own, before = own_and_patched("granite", logits_scaling=2.0, tie_word_embeddings="tied" in name)
    after = WRAPPERS[name](copy.deepcopy(own))
    patch_loss(after)
    expected = train(WRAPPERS[name](own), rank)
    assert len(expected) > 2
    for when, model in {"before": WRAPPERS[name](before), "after": after}.items():
        try:
            assert_same(train(model, rank), expected)
        except AssertionError as error:
            raise AssertionError(f"patched {when} {name}") from error


def a_tensor_parallel_head_is_refused(rank, ranks):
    _, model = own_and_patched(vocab_size=212)
    parallelize_module(
        model.lm_head, init_device_mesh("cpu", (2,)), ColwiseParallel(output_layouts=Replicate())
    )
    with pytest.raises(NotImplementedError, match="to ordinary tensors"):
        model(**BATCH)


def test_two_processes(tmp_path):
    jobs = [functools.partial(trains_alike, name) for name in WRAPPERS]
    in_a_group(2, [*jobs, a_tensor_parallel_head_is_refused], tmp_path)
