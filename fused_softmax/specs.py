"""The compile-time choices of the row kernels."""

from dataclasses import dataclass

from fused_softmax.runtime.spec import Spec


@dataclass(frozen=True)
class CpuSoftmax(Spec):
    program = "fused_softmax.cpu.softmax:softmax"

    dtype: str
    out_dtype: str
    log: bool
    chunk: int  # columns whose exponentials are kept, so that a row this wide needs them only once


@dataclass(frozen=True)
class CudaSoftmax(Spec):
    program = "fused_softmax.cuda.softmax:softmax"

    dtype: str
    out_dtype: str
    log: bool
    layout: str
    rows: int
    cols: int
    threads: int
    vector: int  # elements per load: 1 unless every row is 16-byte aligned
    streams: bool  # rows may be wider than `cols`
