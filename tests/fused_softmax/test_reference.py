"""The yardstick must be able to fail."""

import pytest
import torch

from fused_softmax.reference import allowed_error, relative_error
from tests.support import INF, NAN, quick

pytestmark = quick


@pytest.mark.parametrize(
    ("actual", "exact", "error"),
    [
        ([0, 0], [1e-9, 2e-9], 1),
        ([1, 2.5], [1, 2], 0.25),
        ([1, NAN], [1, 2], INF),
        ([1, 2], [1, NAN], INF),
        ([1, -1e38], [1, -INF], INF),
        ([1e-9], [0], INF),
        ([NAN, -INF, 3], [NAN, -INF, 4], 0.25),
    ],
)
def test_relative_error(actual, exact, error):
    assert relative_error(torch.tensor(actual), torch.tensor(exact)) == pytest.approx(error)


def test_a_broken_peer_allows_nothing():
    with pytest.raises(ValueError, match="sets no bound"):
        allowed_error(torch.tensor([NAN]), torch.tensor([1.0]))
