import pytest
import transformers

from attention.api.transformers.band_mask import BandMask


@pytest.fixture
def no_dense_mask(monkeypatch):
    def attend(module, query, key, value, attention_mask, **options):
        assert isinstance(attention_mask, BandMask)
        return ours(module, query, key, value, attention_mask, **options)

    functions = transformers.AttentionInterface._global_mapping
    ours = functions["fused_softmax"]
    monkeypatch.setitem(functions, "fused_softmax", attend)
    monkeypatch.setattr(BandMask, "keeps", None)
