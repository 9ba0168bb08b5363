"""What a kernel's blocks need of the GPU and of the arguments: noted in tracing, and checked by `launch`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

_ATTRIBUTE = "fused_softmax.requirements"


class GpuLimits(Protocol):
    """The part of a `Gpu` that is checked. Importing that would make every kernel depend on the launcher."""

    @property
    def arch(self) -> str: ...

    @property
    def shared_bytes(self) -> int: ...


class Vectors(NamedTuple):
    """The tensor `name` moves in aligned runs of `width` elements along `axis`."""

    name: str
    axis: int
    width: int
    reaches_edge: bool  # so that the size of `axis` must be whole runs too


@dataclass(frozen=True)
class Requirements:
    """They travel with a kernel, as an attribute of its `PrimFunc`."""

    hopper: bool = False  # it uses sm_90a's own instructions
    shared_bytes: int = 0
    vectors: list[Vectors] = field(default_factory=list)

    @classmethod
    def of(cls, func: Any) -> "Requirements":
        """Returns a kernel's requirements. One that a plain `T.prim_func` made has none."""
        stored = func.attrs.get(_ATTRIBUTE)
        if stored is None:
            return cls()
        fields = json.loads(str(stored))
        return cls(fields["hopper"], fields["shared_bytes"], [Vectors(*each) for each in fields["vectors"]])

    def attached_to(self, func: Any) -> Any:
        return func.with_attr(_ATTRIBUTE, json.dumps(asdict(self)))

    def check_gpu(self, gpu: GpuLimits) -> None:
        if self.hopper and gpu.arch != "sm_90a":
            raise ValueError(
                f"kernel uses blocks.sm90, which {gpu.arch} cannot run: launch it on an H100 or H200, or "
                "inside emulate('sm_90a'), or build it from SharedTile and gemm"
            )
        if self.shared_bytes > gpu.shared_bytes:
            raise ValueError(
                f"kernel needs {self.shared_bytes} bytes of shared memory, and {gpu.arch} gives a block "
                f"{gpu.shared_bytes}: use smaller or fewer tiles"
            )

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        for name, axis, width, reaches_edge in self.vectors:
            tensor = arguments[name]
            start = tensor.data_ptr() // tensor.element_size()
            strides = [stride for other, stride in enumerate(tensor.stride()) if other != axis]
            if reaches_edge and tensor.shape[axis] % width:
                raise ValueError(
                    f"{name}.shape[{axis}] is {tensor.shape[axis]}, but the kernel moves {width} elements at "
                    f"a time: pad it to a multiple of {width}"
                )
            if any(offset % width for offset in (start, *strides)):
                raise ValueError(
                    f"{name} has strides {tensor.stride()} and starts {start % width} elements off a "
                    f"boundary, but the kernel moves aligned vectors of {width}: pass "
                    f"{name}.clone(memory_format=torch.contiguous_format)"
                )
