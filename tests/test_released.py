"""What users stored with a release must open whole. Commit 0c634a5 wrote the files in released/."""

import shutil

import pytest
import torch

from attention import MultiheadAttention, flash_attn_func, flash_attn_with_kvcache
from fused_softmax import softmax
from fused_softmax.runtime.targets import target_of
from fused_softmax.runtime.tuning.tables import read_table, tables_directory
from fused_softmax.tools.precompile import kernels_of
from fused_softmax.tools.tuner import all_cases
from tests.support import ROOT, emulated, quick

RELEASED = ROOT / "tests" / "released"


def test_a_pickled_layer_gives_its_results():
    stored = torch.load(RELEASED / "layer.pt", weights_only=False)
    layer, x = stored["layer"], stored["x"]
    assert type(layer) is MultiheadAttention and layer._forward_pre_hooks
    torch.testing.assert_close(layer(x, x, x)[0], stored["out"])

    fresh = MultiheadAttention(8, 2, batch_first=True, add_bias_kv=True)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x, x, x)[0], layer(x, x, x)[0])


def tiles_that_run(arch):
    """Of attention's forward, backward and decode, and of softmax and its backward."""

    def calls():
        q = torch.zeros(1, 256, 1, 128, dtype=torch.bfloat16, requires_grad=True)
        x = torch.zeros(999, 16384, dtype=torch.bfloat16, requires_grad=True)
        flash_attn_func(q, q, q).sum().backward()
        flash_attn_with_kvcache(q[:, :1], q, q, cache_seqlens=9)
        softmax(x).backward(x)

    with emulated(arch):
        specs = kernels_of(calls, target_of(torch.device("cpu")))
    attention = [(spec.queries, spec.keys) for spec in specs if hasattr(spec, "keys")]
    return attention + [spec.tile.cols for spec in specs if hasattr(spec, "tile")]


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("sm_80", [(64, 32), (64, 64), (64, 128), 8192, 8192]),
        ("sm_90a", [(128, 176), (64, 128), (64, 128), 8192, 8192]),
    ],
)
@quick
def test_a_version_1_table_selects_its_kernels(tables, arch, expected):
    assert tiles_that_run(arch) != expected
    shutil.copy(RELEASED / f"emulated+{arch}.json", tables_directory())
    assert tiles_that_run(arch) == expected
    stored = read_table(f"emulated {arch}")["winners"]
    assert len(stored) == 5 and stored.keys() <= {case.name for case in all_cases(torch.bfloat16)}
