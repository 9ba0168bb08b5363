"""All that the library uses of PyTorch's private API. docs/architecture.md says which tests check it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo import eval_frame
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.autograd import forward_ad, profiler
from torch.autograd.function import Function, _SingleLevelFunction
from torch.compiler import is_compiling

is_autocasting = torch._C._is_any_autocast_enabled
# For tensor subclasses that act in __torch_dispatch__.
no_torch_function = torch._C._disabled_torch_function_impl
without_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
# Lets `direct_apply` record at the level of the `torch.func` transform that the dispatcher is serving.
within_one_transform = enable_single_level_autograd_function
# (wrapper, function): Dynamo makes `function` a graph, whose closure's tensors become arguments, and the
# compiled program calls `wrapper(graph)`.
call_as_subgraph = dynamo_bypassing_wrapper


def is_observed() -> bool:
    """Whether a compiler, a tracer, a profiler, a mode or a transform must see this thread's calls."""
    return (
        is_compiling()
        or profiler._is_profiler_enabled
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def is_intercepted() -> bool:
    """Like `is_observed`, but for the profiler, which changes no call."""
    modes = _is_torch_function_mode_enabled() or _len_torch_dispatch_stack() > 0
    return modes or is_compiling() or _are_functorch_transforms_active() or _is_tracing()


def is_transformed() -> bool:
    """Whether this runs under `torch.func`, `torch.export` or `torch.jit.trace`."""
    return _are_functorch_transforms_active() or torch.compiler.is_exporting() or torch.jit.is_tracing()


def current_stream_getter() -> Callable[[int], int]:
    """From a device's index to its current stream's handle. A `torch.cuda.Stream` takes microseconds."""
    return torch._C._cuda_getCurrentRawStream


def is_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def direct_apply(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """An autograd function's `apply`, without the handling of transforms, which takes microseconds."""
    methods = dict(forward=forward, backward=backward, _compiled_autograd_key=Function._compiled_autograd_key)
    function: Any = type(name, (_SingleLevelFunction,), {key: staticmethod(f) for key, f in methods.items()})
    return function.apply


def has_values(x: torch.Tensor) -> bool:
    """Whether it is a real tensor with memory of its own: not a tracer's, a transform's or a subclass."""
    return (
        not is_compiling()
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and not (x.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(x) or x._is_zerotensor())
        and torch._C._has_storage(x)
    )


def below_autograd(op: Any, keyset: Any, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    """From an op's autograd kernel, the rest of its dispatch.

    It runs in the caller's grad modes, which outer transforms need, and which an autograd function turns off.
    """
    backward, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def run() -> Any:
        with torch._C._AutoDispatchBelowAutograd(), ExitStack() as modes:
            if _are_functorch_transforms_active() or is_forward_ad():
                modes.enter_context(torch.set_grad_enabled(backward))
                modes.enter_context(forward_ad._set_fwd_grad_enabled(forward))
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)

    return run


def teach_inductor_storage_offsets() -> None:
    """Inductor takes a view's symbolic storage offset for 0, and so gives an op the wrong view to write to.

    It lowers `sym_size` to the size that was traced, and lacks the same rule for `sym_storage_offset`.
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def traced_offset(tensor: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings[torch.ops.aten.sym_storage_offset.default] = traced_offset


def is_last_backward() -> bool:
    """Whether the running backward pass frees its graph, so that no other can read what was saved."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def process_group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def has_kernel(op: Any, key: str) -> bool:
    """Whether the dispatcher has something to run for an op at a dispatch key, such as "CUDA"."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key)


def argument_defaults(op: Any) -> dict[str, Any]:
    """Returns an op's parameters in order, each with its default, or None if it has none."""
    return {parameter.name: parameter.default_value for parameter in op._schema.arguments}


def unregister(library: torch.library.Library) -> None:
    """Removes a library's kernels from the dispatcher now, rather than when it is collected."""
    library._destroy()


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but without importing PyTorch's compiler, which takes a second."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def call_with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Inside a subgraph, where Dynamo otherwise refuses them."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)
