"""A Python number that changes in a mod's closure becomes a run-time value."""

import torch
from torch.utils.checkpoint import checkpoint

from attention import flash_attn_func, flash_attn_with_kvcache, reference
from attention.mods.numbers import histories
from fused_softmax.runtime.pytorch.dispatch import plans
from tests.attention.problems import inputs
from tests.support import assert_as_promised, exhaustive, exhaustive_except, on


@on("cpu", "sm_80")
@exhaustive_except(backend="cpu")
def test_a_decode_loop_compiles_nothing_after_its_second_step(backend, launches):
    q, k, v = inputs(backend, 1, 40)
    for step, n in enumerate([5, 6, 7, 0, 30, 2**40]):
        out = flash_attn_with_kvcache(q, k, v, mask_mod=lambda b, h, i, j, n=n: j <= i + n, num_splits=1)
        if step == 1:
            kernels = {spec for spec, _ in launches}
        seen = k[:, : n + 1], v[:, : n + 1]
        assert_as_promised(
            out, *(reference.attention(q, *seen, dtype=t)[0] for t in (torch.float64, q.dtype))
        )
    assert {spec for spec, _ in launches} == kernels


@exhaustive
@on("cpu", "sm_80")
def test_a_loaded_number_gives_the_bits_of_a_constant_even_across_a_checkpoint(backend, launches):
    def attend(q, slopes, gain, window):
        return flash_attn_func(
            q,
            k,
            v,
            score_mod=lambda s, b, h, i, j: s / gain + slopes[h] * (j - i),
            mask_mod=lambda b, h, i, j: (i - j).abs() < window,
        )

    def results(*numbers, meanwhile=lambda: None):
        leaves = q.clone().requires_grad_(), slopes.clone().requires_grad_()
        out = checkpoint(attend, *leaves, *numbers, use_reentrant=False)
        meanwhile()
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    q, k, v = inputs(backend, 20, 30)
    slopes = backend.randn(q.shape[2], dtype=torch.float32) / 9
    constant = results(0.7, 9)
    assert not any(history.changed for history in histories.values())
    mixed = results(0.7, 9, meanwhile=lambda: attend(q, slopes, 1.3, 4))
    plans.clear()
    launches.clear()
    loaded = results(0.7, 9)
    assert len(launches[0][0].variant.captured) == 3
    assert torch.equal(loaded[0], constant[0])
    torch.testing.assert_close([mixed, loaded], [constant, constant])
