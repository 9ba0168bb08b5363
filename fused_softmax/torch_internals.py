"""All that the library uses of PyTorch's private API, which any release may change.

Each name is looked up by `_find`, so that a PyTorch without it can still import the library. Then the public
API takes its place, which is slower. Where there is none, the feature that needs the name raises an error.
tests/test_torch_internals.py checks what each name does, and test_torch_fallbacks.py the calls without it.
"""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling


def _find(name: str) -> Any:
    """Returns the object that "module:attribute" names, or None if this PyTorch lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _unavailable(feature: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{feature} needs PyTorch's private {name.replace(':', '.')}, which PyTorch {torch.__version__} "
        "lacks: update fused-softmax, or install an earlier PyTorch"
    )


def _required(name: str, feature: str) -> Any:
    """Like `_find`, for a function with no public counterpart. A missing one raises when it is called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise _unavailable(feature, name)

    return _find(name) or refuse


# Who is watching a call. Where PyTorch cannot be asked, the answer is "somebody": the call then goes through
# the dispatcher, which is always right.


def _assume_yes() -> bool:
    return True


def _holder_of(name: str, assumed: object) -> Any:
    """Returns the module of a variable that changes, or else an object on which it is always `assumed`."""
    module, _, variable = name.partition(":")
    return SimpleNamespace(**{variable: assumed}) if _find(name) is None else _find(module)


_transforms_active = _find("torch._C:_are_functorch_transforms_active")
_may_be_transformed = _transforms_active or _assume_yes
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled") or _assume_yes
_count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack") or _assume_yes
_is_jit_tracing = _find("torch._C:_is_tracing") or torch.jit.is_tracing
_profiler = _holder_of("torch.autograd.profiler:_is_profiler_enabled", assumed=True)
_forward_ad = _holder_of("torch.autograd.forward_ad:_current_level", assumed=0)


def is_observed() -> bool:
    """Whether a compiler, a tracer, a profiler, a mode or a transform must see this thread's calls."""
    return (
        is_compiling()
        or _profiler._is_profiler_enabled
        or _has_function_mode()
        or _count_dispatch_modes() > 0
        or _may_be_transformed()
        or _is_jit_tracing()
    )


def is_intercepted() -> bool:
    """Like `is_observed`, but without the profiler, which changes no call."""
    has_mode = _has_function_mode() or _count_dispatch_modes() > 0
    return has_mode or is_compiling() or _may_be_transformed() or _is_jit_tracing()


def is_transformed() -> bool:
    """Whether this is known to run under `torch.func`, `torch.export` or `torch.jit.trace`."""
    return _is_under_torch_func() or torch.compiler.is_exporting() or torch.jit.is_tracing()


def _is_under_torch_func() -> bool:
    return _transforms_active is not None and _transforms_active()


def is_forward_ad() -> bool:
    """Whether Python code has entered forward mode."""
    return _forward_ad._current_level >= 0


def may_have_tangents() -> bool:
    """Like `is_forward_ad`, for an op's autograd rules, which a compiled or exported graph also reaches.

    Such a graph enters forward mode without telling Python. Only its `torch.func.jvp` can be noticed.
    """
    return is_forward_ad() or (not torch.compiler.is_dynamo_compiling() and _may_be_transformed())


def is_untraceable_dual(x: torch.Tensor) -> bool:
    """Whether `x` is a tracer's dual tensor outside `torch.func`, which `may_have_tangents` would miss."""
    return not _may_be_transformed() and not has_values(x)


def is_differentiated() -> bool:
    """In a backward pass, whether its steps may need derivatives: under `create_graph` or in forward mode."""
    return torch.is_grad_enabled() or may_have_tangents()


def _is_autocasting_publicly() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


is_autocasting = _find("torch._C:_is_any_autocast_enabled") or _is_autocasting_publicly


# Tensors and streams.


def has_values(x: torch.Tensor) -> bool:
    """Whether `x` is a real tensor with memory of its own: not a tracer's, a transform's or a subclass.

    One whose storage has been freed counts too.
    """
    if is_compiling() or type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta:
        return False
    try:
        storage = x.untyped_storage()
        return storage.data_ptr() != 0 or storage.nbytes() == 0
    except RuntimeError:  # it is sparse, or a transform's wrapper
        return False


def current_stream_getter() -> Callable[[int], int]:
    """Returns a function from a device's index to its current stream's handle."""
    return getattr(torch._C, "_cuda_getCurrentRawStream", None) or _current_stream_publicly


def _current_stream_publicly(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream  # making a `Stream` takes microseconds


# For tensor subclasses that act in `__torch_dispatch__`.
_SUBCLASSES = "a score_mod, a mask_mod, transformers' mask or patch_loss"
make_wrapper_subclass = _required("torch:Tensor._make_wrapper_subclass", _SUBCLASSES)
no_torch_function = _required("torch._C:_disabled_torch_function_impl", _SUBCLASSES)
without_subclass_torch_function = _required("torch._C:DisableTorchFunctionSubclass", _SUBCLASSES)
tree_map_only = _required("torch.utils._pytree:tree_map_only", _SUBCLASSES)


# Autograd. A single-level function records at one level of `torch.func`: the one that the dispatcher is
# serving. It also skips `torch.autograd.Function`'s handling of transforms, which takes microseconds.

_SINGLE_LEVEL_FUNCTION = "torch.autograd.function:_SingleLevelFunction"
_single_level_function = _find(_SINGLE_LEVEL_FUNCTION)
_enable_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
_compiled_autograd_key = _find("torch.autograd.function:Function._compiled_autograd_key")
_is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
_set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
_has_single_level = None not in (
    _single_level_function,
    _enable_single_level,
    _compiled_autograd_key,
    _is_forward_grad_enabled,
    _set_forward_grad_enabled,
)

_skipping_autograd = _find("torch._C:_AutoDispatchBelowAutograd") or nullcontext
_after_autograd_keys = _find("torch._C:_after_autograd_keyset")
_keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph") or _assume_yes


def direct_apply(name: str, **functions: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the `apply` of a new autograd function. Under `torch.func`, use `within_one_transform`.

    `functions` are its static methods: `forward`, `backward` and perhaps `jvp`.
    """
    methods = {method: staticmethod(function) for method, function in functions.items()}
    base = torch.autograd.Function
    if _has_single_level:
        base = _single_level_function
        methods["_compiled_autograd_key"] = staticmethod(_compiled_autograd_key)
    function: Any = type(name, (base,), methods)
    return function.apply


def within_one_transform() -> AbstractContextManager[Any]:
    """Lets `direct_apply`'s function record at the level of `torch.func` that the dispatcher is serving."""
    if _has_single_level:
        return _enable_single_level()
    if _is_under_torch_func():
        raise _unavailable("a gradient under torch.func", f"{_SINGLE_LEVEL_FUNCTION} and its helpers")
    return nullcontext()  # under a transform that cannot be seen, PyTorch refuses the public function


def below_autograd(
    op: Any, keyset: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None
) -> Callable[[], Any]:
    """From an op's autograd kernel, returns a function that runs the rest of its dispatch.

    That runs in the caller's grad modes, which outer transforms need and an autograd function turns off.
    """
    if _after_autograd_keys is None:
        keyset = keyset.remove(keyset.highestPriorityTypeId())
    else:
        keyset = keyset & _after_autograd_keys
    has_outer_levels = _has_single_level and (_may_be_transformed() or is_forward_ad())
    grad_enabled = torch.is_grad_enabled()
    forward_grad_enabled = _is_forward_grad_enabled() if has_outer_levels else None

    def run() -> Any:
        with _skipping_autograd(), ExitStack() as modes:
            if has_outer_levels:
                modes.enter_context(torch.set_grad_enabled(grad_enabled))
                modes.enter_context(_set_forward_grad_enabled(forward_grad_enabled))
            return op.redispatch(keyset, *arguments, **(keywords or {}))

    return run


def is_last_backward() -> bool:
    """Whether the running backward pass is known to free its graph, so that no other reads what was saved."""
    return not _keeps_graph()


# The dispatcher and process groups.

_has_computed_kernel = _find("torch._C:_dispatch_has_computed_kernel_for_dispatch_key")
_destroy_library = _required("torch.library:Library._destroy", "undoing patch_pytorch or a custom_op")


def has_kernel(op: Any, key: str) -> bool:
    """Whether the dispatcher has something to run for an op at a dispatch key, such as "CUDA"."""
    if _has_computed_kernel is not None:
        return _has_computed_kernel(op.name(), key)
    try:
        torch.library.get_kernel(op, key)
    except RuntimeError:
        return False
    return True


def argument_defaults(op: Any) -> dict[str, Any]:
    """Returns an op's parameters in order, each with its default, or None if it has none."""
    return {each.name: each.default_value for each in _schema_of(op, "patch_pytorch").arguments}


def mutates_arguments(op: Any) -> bool:
    """Whether an op writes to one of its arguments."""
    return _schema_of(op, _SUBCLASSES).is_mutable


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns those of a call's arguments that its op writes to."""
    parameters = _schema_of(op, _SUBCLASSES).arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def _schema_of(op: Any, feature: str) -> Any:
    schema = getattr(op, "_schema", None)
    if schema is None:
        raise _unavailable(feature, "OpOverload._schema")
    return schema


def unregister(library: torch.library.Library) -> None:
    """Removes a library's kernels from the dispatcher now, rather than when it is collected."""
    _destroy_library(library)


def process_group_named(name: Any) -> Any:
    """Returns the process group of that `group_name`, which is how an op's schema can hold one."""
    return _required("torch.distributed.distributed_c10d:_resolve_process_group", "group")(name)


REPLICATE_METHOD = "_replicate_for_data_parallel"  # `nn.DataParallel` calls it on each module, for each GPU


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether either version of FSDP is known to shard a module's parameters."""
    return getattr(module, "_is_fsdp_managed_module", False)


# The compiler. Importing it takes a second or more, so most of its names are looked up when they are used.

_set_frame_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_frame_strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_skip_frame = _find("torch._C:_dynamo.eval_frame._FrameAction.SKIP")

_COMPILED_MODS = "a score_mod or a mask_mod under torch.compile"
# (wrapper, function): Dynamo makes `function` a graph, whose closure's tensors become arguments, and the
# compiled program calls `wrapper(graph)`.
call_as_subgraph = _required("torch._higher_order_ops.wrap:dynamo_bypassing_wrapper", _COMPILED_MODS)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but without importing the compiler."""
    if None in (_set_frame_strategy, _frame_strategy, _skip_frame):
        return torch.compiler.disable(function)
    _set_frame_strategy(function.__code__, _frame_strategy(_skip_frame, _skip_frame))
    return function


def call_with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function inside a subgraph, where Dynamo otherwise refuses side effects."""
    name = "_disable_side_effect_safety_checks_for_current_subtracer"
    call = getattr(torch._dynamo.utils, name, None)  # Dynamo traces this, and could not trace `_find`
    if call is None:
        raise _unavailable(_COMPILED_MODS, f"torch._dynamo.utils.{name}")
    return call(function, *arguments)


def teach_inductor_storage_offsets() -> None:
    """Inductor takes a view's symbolic storage offset for 0, and so gives an op the wrong view to write to.

    It lowers `sym_size` to the size that was traced, and lacks the same rule for `sym_storage_offset`.
    """
    lowerings = _find("torch._inductor.lowering:lowerings")
    compilation = _find("torch._inductor.virtualized:V")
    if lowerings is None or compilation is None:
        raise _unavailable("compiling an append to a view of a KV cache", "torch._inductor.lowering")

    def traced_offset(tensor: Any) -> Any:
        offset = compilation.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings[torch.ops.aten.sym_storage_offset.default] = traced_offset
