"""Times calls interleaved, so that a change in the machine's speed affects all of them alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

Call = Callable[[], object]

ROUNDS = 11  # odd, so that the median is a sample
_BURST_SECONDS = 0.02  # long enough to make the timer's overhead negligible
_GPU_CALLS_PER_ROUND = 3  # there a sample is one call, not a burst
_FLUSH_BYTES = 2**30  # reading them flushes the L2, and lasts until Python has launched the next call


def median_seconds(calls: Sequence[Call], device: torch.device, rounds: int = ROUNDS) -> list[float]:
    """Returns the median time of each call. On a GPU it is taken with CUDA events, from a cold L2."""
    for call in calls:
        call()  # compiles
    if device.type == "cuda":
        with torch.cuda.device(device):
            return _on_gpu(calls, _GPU_CALLS_PER_ROUND * rounds)
    return median_of_bursts([partial(burst, call) for call in calls], rounds)


def median_of_bursts(bursts: Sequence[Callable[[int], float]], rounds: int) -> list[float]:
    """Returns the median of each of `bursts`, which takes a number of calls and returns their mean time.

    Each burst is sized by the one before. Sized once, a side whose first calls fault in their memory would
    keep short bursts, with colder caches than the others'.
    """
    samples = [[each(1)] for each in bursts]
    for _ in range(rounds):
        for each, seconds in zip(bursts, samples, strict=True):
            seconds.append(each(max(round(_BURST_SECONDS / seconds[-1]), 1)))
    return [statistics.median(seconds[1:]) for seconds in samples]


def burst(call: Call, count: int) -> float:
    """Returns the mean seconds of `count` calls in a row."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _on_gpu(calls: Sequence[Call], rounds: int) -> list[float]:
    flush = torch.zeros(_FLUSH_BYTES // torch.float32.itemsize, device="cuda")

    def between_events(call: Call) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        flush.sum()  # writing instead would leave dirty lines for the call to pay for
        start.record()
        call()
        end.record()
        return start, end

    samples = [list(map(between_events, calls)) for _ in range(rounds)]
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in column) / 1e3
        for column in zip(*samples, strict=True)
    ]
