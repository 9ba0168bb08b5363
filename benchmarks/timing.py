"""Times calls in turns, so that a change in the machine's speed hits all of them alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fused_softmax.runtime.targets import target_of

_BURST_SECONDS = 0.02  # long enough to hide the clock and a GPU's launch latency


def median_seconds(
    calls: Sequence[Callable[[], object]], device: torch.device, rounds: int = 11
) -> list[float]:
    def burst(call: Callable[[], object], count: int) -> float:
        _synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        _synchronize(device)
        return (time.perf_counter() - start) / count

    for call in calls:
        burst(call, 2)  # compiles
    counts = [max(round(_BURST_SECONDS / burst(call, 1)), 1) for call in calls]
    samples = [[burst(call, count) for call, count in zip(calls, counts, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
        hardware = f"{model}, {torch.get_num_threads()} threads"
    return f"Running on {target_of(device)}: {hardware}; PyTorch {torch.__version__}"


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
