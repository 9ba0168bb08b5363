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
_MAX_SHARED_BYTES = 1024 * max(limits.shared_kib for limits in LIMITS.values())


@dataclass
class Trace:
    """What the blocks have asked for so far, in the kernel that is being built."""

    hopper: bool = False
    shared_bytes: dict[Any, int] = field(default_factory=dict)  # by the thread index of each T.Kernel
    # As `Vectors`, but with the buffer: a macro may have renamed it, until the trace ends.
    vectors: list[tuple[Buffer, int, int, bool]] = field(default_factory=list)

    @staticmethod
    def current() -> "Trace | None":
        """Returns the trace of the kernel that is being built, or None under a plain `T.prim_func`."""
        return notes().get(Trace)

    @staticmethod
    def required_by(block: str) -> "Trace":
        """Like `current`, but raises an error that names `block` where there is none."""
        trace = Trace.current()
        if trace is None:
            raise ValueError(
                f"{block} needs a function decorated with blocks.kernel, in place of T.prim_func"
            )
        return trace

    def take_shared(self, size: int, subject: str) -> None:
        """Counts `size` more bytes of shared memory, and refuses a total that no GPU has."""
        thread = T.get_thread_binding()
        total = self.shared_bytes.get(thread, 0) + size
        self.shared_bytes[thread] = total
        if total > _MAX_SHARED_BYTES:
            raise ValueError(
                f"{subject} brings the block's shared memory to {total} bytes, and no GPU has more than "
                f"{_MAX_SHARED_BYTES}: use smaller tiles, or fewer tiles or stages"
            )

    def requirements(self) -> Requirements:
        vectors = {
            Vectors(buffer.name, axis, width, at_edge) for buffer, axis, width, at_edge in self.vectors
        }
        return Requirements(self.hopper, max(self.shared_bytes.values(), default=0), sorted(vectors))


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
    """Decorates a GPU kernel that is made of blocks, in place of `T.prim_func`.

    TileLang then adds no barrier, bounds check or warp of its own: the blocks place theirs. They also note
    what they need of the GPU and of the arguments, which `fused_softmax.launch` checks. TileLang reads the
    function's source, so define it in a file.

    Args:
        function: The kernel, in TileLang. Annotate each parameter with `T.Tensor(shape, dtype)`,
            `T.StridedTensor(shape, strides, dtype)` or a scalar type such as `T.int32`.

    Returns:
        A TileLang `PrimFunc`, to pass to `fused_softmax.launch`. It is compiled at its first launch.

    Raises:
        TypeError: A parameter has no such annotation, or is a bfloat16 scalar.
        ValueError: The blocks need more shared memory than any GPU has, or are used in a way that no GPU
            could run.

    Example:
        @kernel
        def softmax_kernel(x: Matrix, y: Matrix):
            with T.Kernel(T.ceildiv(rows, layout.rows), threads=layout.lanes) as block:
                ...

        fused_softmax.launch(softmax_kernel, x, y)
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
    """Raises unless all threads get here: for what is spread over them, or ends in `__syncthreads`."""
    if len(set(paths_by_thread())) > 1:
        raise ValueError(
            f"only some of the block's threads would reach {subject}, which needs all: move the call out of "
            "the branch or loop that depends on the thread"
        )


def _annotations(function: Callable[..., None], local_names: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a function's annotations. Postponed ones are evaluated, and may name the locals around it."""
    kinds = inspect.get_annotations(function)
    for name, kind in kinds.items():
        if type(kind) is str:  # not isinstance, as in `eval_str`: T.float32 is a string too
            kinds[name] = eval(kind, function.__globals__, local_names)
    return kinds


def _parameter(name: str, kind: Any) -> Any:
    """Returns a new parameter of this kind. `T.prim_func` would merge those that share an annotation."""
    if callable(kind) and not isinstance(kind, type):  # such as T.int32
        kind = kind()
    if isinstance(kind, tirx.Buffer):
        return T.StridedTensor(tuple(kind.shape), tuple(kind.strides), kind.dtype)
    if isinstance(kind, tirx.Var):
        if kind.dtype == "bfloat16":
            raise TypeError(f"TileLang has no scalar parameter of bfloat16: annotate {name} with T.float32")
        return kind
    raise TypeError(f"annotate {name} with T.Tensor(shape, dtype) or a type like T.int32, not {kind}")


def _shared_buffers(func: PrimFunc) -> list[int]:
    """Returns how many shared buffers each of the function's blocks allocates."""
    counts = []

    def visit(node: Any) -> None:
        if isinstance(node, tirx.SBlock):
            counts.append(sum(buffer.scope().startswith("shared") for buffer in node.alloc_buffers))

    tirx.stmt_functor.post_order_visit(func.body, visit)
    return counts
