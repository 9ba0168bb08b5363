"""A model beside its patched copy, and the comparison of their training steps."""

import copy

import torch

from attention import patch_loss
from attention.api.model_loss.lazy import LazyLogits
from fused_softmax.reference import relative_error
from tests.attention.transformers.families import tiny_batch, tiny_model

BATCH = tiny_batch("llama", rows=4)


def sharp_model(family="llama", **options):
    """Returns a tiny model whose logits are large enough for a cap to matter, and whose bias is not 0."""
    model = tiny_model(family, **options)
    with torch.no_grad():
        for parameter in model.get_output_embeddings().parameters():
            parameter.normal_(std=0.3)
    return model


def own_and_patched(family="llama", dtype=torch.float32, **options):
    own = sharp_model(family, **options).to(dtype)
    patched = copy.deepcopy(own)
    patch_loss(patched)
    return own, patched


def gradients(model):
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def step(model, inputs=BATCH):
    """Returns the loss and the gradients: all of them together, and each one of the head's."""
    model.zero_grad()
    torch.manual_seed(0)  # for dropout
    loss = model(**inputs).loss
    loss.backward()
    head = model.get_output_embeddings().named_parameters()
    return {"loss": loss, "all": gradients(model)} | {name: x.grad for name, x in head if x.grad is not None}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert expected[name].any() and relative_error(actual[name], expected[name]) < 1e-5, name


def is_patched(model, inputs=BATCH):
    return isinstance(model(**inputs).logits, LazyLogits)
