"""Every causal family in transformers gives its own loss and gradients, or is refused."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from attention import patch_loss
from tests.attention.model_loss.steps import assert_same, is_patched, sharp_model, step
from tests.attention.transformers.families import FAMILIES, NOT_RUNNABLE, tiny_batch, tiny_config, tiny_model
from tests.support import ROOT, exhaustive, exhaustive_except

REFUSED = {
    "musicgen": "makes them without calling the module",
    "musicgen_melody": "makes them without calling the module",
    "prophetnet": "passes them to aten.transpose",
}
# Each family that has one of these gets it, since most are off by default.
LOSS_OPTIONS = {
    "final_logit_softcapping": 3.0,
    "logits_soft_cap": 3.0,
    "output_logit_soft_cap": 3.0,
    "logit_scale": 0.25,
    "logits_scaling": 4.0,
    "lm_head_multiplier": 0.25,
    "z_loss_coefficient": 0.1,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}


def loss_options(family):
    values = tiny_config(family).get_text_config().to_dict()
    return {name: value for name, value in LOSS_OPTIONS.items() if name in values}


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in REFUSED | NOT_RUNNABLE])
@exhaustive_except(family=["bamba", "bart", "bert", "cohere", "gemma2", "git", "inkling_text", "mixtral"])
def test_a_family_has_its_own_loss_gradients_and_logits(family):
    model = sharp_model(family, **loss_options(family))
    batch = tiny_batch(family)

    def results():
        mean = step(model, batch)
        with torch.no_grad():
            output = model.eval()(**batch, num_items_in_batch=torch.tensor(100))
        model.train()
        return mean | {"evaluated": output.loss, "logits": output.logits.detach()}

    own = results()
    patch_loss(model)
    assert_same(results(), own)
    assert is_patched(model, batch)


@exhaustive
def test_gemma3n_on_text(monkeypatch):
    """Its vision tower needs timm, and text does not go through it."""
    from_config = transformers.AutoModel.from_config

    def without_vision(config, **options):
        return (
            torch.nn.Identity() if config.model_type == "gemma3n_vision" else from_config(config, **options)
        )

    monkeypatch.setattr(transformers.AutoModel, "from_config", without_vision)
    test_a_family_has_its_own_loss_gradients_and_logits("gemma3n")


@pytest.mark.parametrize("family", REFUSED)
def test_a_family_that_needs_its_logits_is_refused_and_listed(family):
    model = tiny_model(family)
    name = type(model).__name__
    with pytest.raises(NotImplementedError, match=f"{name} without its logits, because .*{REFUSED[family]}"):
        with patch_loss(model):
            model(**tiny_batch(family))
    assert model(**tiny_batch(family)).loss.isfinite()
    assert f"`{name}`" in (ROOT / "docs/losses.md").read_text()


@pytest.mark.parametrize("family", ["gemma4_assistant", "gemma4_unified_assistant"])
def test_a_family_without_a_loss_is_refused_and_listed(family):
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    model = kind.__new__(kind)  # its layers would need the configuration of a model to draft for
    torch.nn.Module.__init__(model)
    with pytest.raises(NotImplementedError, match="its forward takes no labels"):
        patch_loss(model)
    assert f"`{kind.__name__}`" in (ROOT / "docs/losses.md").read_text()


@exhaustive
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_an_encoder_and_decoder(family):
    config = transformers.AutoConfig.for_model(family, vocab_size=211, d_model=48, decoder_start_token_id=1)
    depths = ("encoder_layers", "decoder_layers", "num_layers", "num_decoder_layers")
    config.update({"d_ff": 32} | dict.fromkeys(depths, 1))
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    if family == "bart":
        model.final_logits_bias.normal_()
    own = step(model)
    patch_loss(model)
    assert_same(step(model), own)
    assert is_patched(model)
