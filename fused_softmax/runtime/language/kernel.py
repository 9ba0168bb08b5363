"""GPU kernels that place their own barriers and check their own bounds, as ones made of blocks do."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T
from tvm import tirx

from fused_softmax.runtime.language.requirements import Requirements, Vectors
from fused_softmax.runtime.language.tracing import Buffer, PrimFunc, notes, paths_by_thread, program
from fused_softmax.runtime.targets import LIMITS

_OPTIONS = {
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_wgmma": True,  # T.gemm is mma.sync on every GPU
}
_MOST_SHARED_BYTES = 1024 * max(limits.shared_kib for limits in LIMITS.values())


@dataclass
class Trace:
    """What the blocks have asked for so far, in the kernel that is being built."""

    hopper: bool = False
    shared_bytes: dict[Any, int] = field(default_factory=dict)  # by the thread index of each T.Kernel
    vectors: list[tuple[Buffer, int, int, bool]] = field(default_factory=list)

    @staticmethod
    def current() -> "Trace | None":
        """None under a plain `T.prim_func`."""
        return notes().get(Trace)

    @staticmethod
    def required_by(block: str) -> "Trace":
        if trace := Trace.current():
            return trace
        raise ValueError(f"{block} needs a function decorated with blocks.kernel, in place of T.prim_func")

    def take_shared(self, size: int, subject: str) -> None:
        thread = T.get_thread_binding()
        total = self.shared_bytes[thread] = self.shared_bytes.get(thread, 0) + size
        if total > _MOST_SHARED_BYTES:
            raise ValueError(
                f"{subject} brings the block's shared memory to {total} bytes, and no GPU has more than "
                f"{_MOST_SHARED_BYTES}: use smaller tiles, or fewer tiles or stages"
            )

    def requirements(self) -> Requirements:
        vectors = sorted({Vectors(each[0].name, *each[1:]) for each in self.vectors})
        return Requirements(self.hopper, max(self.shared_bytes.values(), default=0), vectors)


def gpu_program(
    parameters: Mapping[str, Any], options: Mapping[str, Any] | None = None
) -> Callable[[Callable[[Any], None]], PrimFunc]:
    """Like `kernel`, with the parameters given as data. The body gets them as one namespace."""

    def build(body: Callable[[Any], None]) -> PrimFunc:
        trace = Trace()
        func = program(parameters, _OPTIONS | dict(options or {}), {Trace: trace})(body)
        return trace.requirements().attached_to(func)

    return build


def kernel(function: Callable[..., None]) -> PrimFunc:
    """Use it in place of `T.prim_func`. TileLang then adds no barrier, bounds check or warp of its own.

    `launch` checks the GPU and the arguments against what the kernel's blocks need.
    """
    kinds = _annotations(function, sys._getframe(1).f_locals)
    parameters = {name: _parameter(name, kinds.get(name)) for name in inspect.signature(function).parameters}
    function.__annotations__ = {}
    macro = T.macro(function)

    def body(args: Any) -> None:
        macro(**vars(args))

    body.__name__ = function.__name__
    # With no barriers of its own, TileLang must not give a dead tile's memory to the next.
    func = gpu_program(parameters, {"tl.disable_shared_memory_reuse": True})(body)
    if Requirements.of(func).hopper and any(count > 1 for count in _shared_buffers(func)):
        raise ValueError(
            "WarpRoles needs all of the block's shared memory, to keep its tiles aligned: use SwizzledTile "
            "or TilePipeline in place of SharedTile and T.alloc_shared"
        )
    return func


def require_whole_block(subject: str) -> None:
    """For what is spread over all threads, or ends in `__syncthreads`."""
    if len(set(paths_by_thread())) > 1:
        raise ValueError(
            f"only some of the block's threads would reach {subject}, which needs all: move the call out of "
            "the branch or loop that depends on the thread"
        )


def _annotations(function: Callable[..., None], local_names: Mapping[str, Any]) -> dict[str, Any]:
    """The function's annotations. Postponed ones are evaluated, and may name the locals around it."""
    kinds = inspect.get_annotations(function)
    for name, kind in kinds.items():
        if type(kind) is str:  # not isinstance, as in `eval_str`: T.float32 is a string too
            kinds[name] = eval(kind, function.__globals__, local_names)
    return kinds


def _parameter(name: str, kind: Any) -> Any:
    """A new parameter of this kind. `T.prim_func` makes one buffer of those that share an annotation."""
    kind = kind() if callable(kind) and not isinstance(kind, type) else kind
    if isinstance(kind, tirx.Buffer):
        return T.StridedTensor(tuple(kind.shape), tuple(kind.strides), kind.dtype)
    if isinstance(kind, tirx.Var):
        if kind.dtype == "bfloat16":
            raise TypeError(f"TileLang has no scalar parameter of bfloat16: annotate {name} with T.float32")
        return kind
    raise TypeError(f"annotate {name} with T.Tensor(shape, dtype) or a type like T.int32, not {kind}")


def _shared_buffers(func: PrimFunc) -> list[int]:
    """How many shared buffers each of the function's blocks allocates."""
    counts = []

    def visit(node: Any) -> None:
        if isinstance(node, tirx.SBlock):
            counts.append(sum(buffer.scope().startswith("shared") for buffer in node.alloc_buffers))

    tirx.stmt_functor.post_order_visit(func.body, visit)
    return counts
