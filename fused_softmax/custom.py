"""Runs a kernel that the user has built from the blocks, and makes a PyTorch operation of it."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from fused_softmax.checks import check_allocated
from fused_softmax.runtime.language.requirements import Requirements
from fused_softmax.runtime.launching.binding import load
from fused_softmax.runtime.pytorch.dispatch import plans, remember
from fused_softmax.runtime.spec import Prebuilt
from fused_softmax.runtime.targets import Gpu, target_of

_shapes_only = ContextVar("shapes_only", default=False)  # while PyTorch traces an operation on fake tensors


def launch(kernel: Any, *arguments: Any) -> None:
    """Runs a GPU kernel of your own on CUDA tensors, or inside `emulate` on CPU tensors.

    The kernel is compiled on first use, and runs on the tensors' GPU and its current stream. It returns
    nothing: the kernel writes to the outputs that you pass.

    Args:
        kernel: A function decorated with `blocks.kernel` or `T.prim_func`.
        *arguments: A tensor or a number for each of its parameters, in order, the outputs too.

    Raises:
        TypeError: There are too few or too many arguments, or one has the wrong type or dtype.
        ValueError: The tensors are not all on one GPU; a shape, stride or alignment does not match the
            kernel's signature; or the GPU lacks what the kernel's blocks need.

    Example:
        >>> import tilelang.language as T
        >>> import torch
        >>> import fused_softmax
        >>> from fused_softmax.blocks import kernel
        >>> @kernel
        ... def double(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
        ...     with T.Kernel(1, threads=4):
        ...         y[T.get_thread_binding()] = 2 * x[T.get_thread_binding()]
        >>> y = torch.empty(4)
        >>> with fused_softmax.emulate("sm_80"):
        ...     fused_softmax.launch(double, torch.arange(4.0), y)
        >>> y
        tensor([0., 2., 4., 6.])
    """
    names, requirements = _signature(kernel)
    if len(arguments) != len(names):
        raise TypeError(f"the kernel takes {len(names)} arguments ({', '.join(names)}), not {len(arguments)}")
    if _shapes_only.get():
        return
    devices = {value.device for value in arguments if isinstance(value, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(f"arguments must have tensors on exactly one device, not on {len(devices)}")
    target = target_of(devices.pop())
    if not isinstance(target, Gpu):
        raise ValueError("arguments are CPU tensors: move them to a GPU, or launch inside emulate('sm_80')")
    named = dict(zip(names, arguments, strict=True))
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and not value.untyped_storage().nbytes():
            check_allocated(name, value)
    requirements.check_gpu(target)
    # Binding takes longer than a small kernel. The repr tells 0.0 from -0.0.
    metadata = [(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in arguments]
    key = kernel, target, *metadata
    plan = plans.get(key)
    if plan is None:
        plan = remember(key, load(target, Prebuilt(kernel))(named))
    requirements.check_arguments(named)  # after binding, so that a wrong shape is not blamed on alignment
    plan(named)


def custom_op(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Makes a `torch.library` operation of functions that `launch` your kernels.

    The operation works under autograd and `torch.compile(fullgraph=True)`. Its schema is read from the
    functions' type annotations. Both functions allocate their results, fill them by `launch`, and change no
    argument. Run with `launch` doing nothing, they are their own fake implementations, so they must read no
    tensor's values.

    Args:
        name: "namespace::op". The backward function is registered as "namespace::op_backward".
        forward: A function from tensors and numbers to a tensor, or to a tuple of tensors.
        backward: A function that takes a gradient for each output, then the inputs, then the outputs. It
            returns the gradients of the first inputs, in order. Without it, the operation has no gradient.

    Returns:
        The operation, which is called like `forward`.

    Raises:
        TypeError: There is a `backward`, and `forward` has a keyword-only parameter. Or, at the first call
            that needs a gradient, `backward` has the wrong number of parameters.
        RuntimeError: In the backward pass, an input needs a gradient that `backward` does not return.

    Example:
        >>> import tilelang.language as T
        >>> import torch
        >>> import fused_softmax
        >>> from fused_softmax.blocks import kernel
        >>> @kernel
        ... def double(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
        ...     with T.Kernel(1, threads=4):
        ...         y[T.get_thread_binding()] = 2 * x[T.get_thread_binding()]
        >>> def forward(x: torch.Tensor) -> torch.Tensor:
        ...     y = torch.empty_like(x)
        ...     fused_softmax.launch(double, x, y)
        ...     return y
        >>> def backward(dy: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        ...     return forward(dy.contiguous())
        >>> doubled = fused_softmax.custom_op("example::doubled", forward, backward)
        >>> x = torch.ones(4, requires_grad=True)
        >>> with fused_softmax.emulate("sm_80"):
        ...     doubled(x).sum().backward()
        >>> x.grad
        tensor([2., 2., 2., 2.])
    """
    operation = _register(name, forward)
    if backward is not None:
        _register_backward(name, operation, forward, backward)
    return operation


def _register_backward(
    name: str, operation: Any, forward: Callable[..., Any], backward: Callable[..., Any]
) -> None:
    forward_parameters = inspect.signature(forward).parameters
    for parameter in forward_parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY:
            raise TypeError(f"forward's parameter {parameter.name} is keyword-only: make it positional")
    backward_operation = _register(f"{name}_backward", backward)
    backward_count = len(inspect.signature(backward).parameters)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = _as_tuple(output)
        if backward_count != len(inputs) + 2 * len(outputs):
            raise TypeError(
                f"backward of {name} has {backward_count} parameters: give it {len(outputs)} for the "
                f"outputs' gradients, {len(inputs)} for the inputs and {len(outputs)} for the outputs"
            )
        values = (*inputs, *outputs)
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in values))
        ctx.scalars = [None if isinstance(value, torch.Tensor) else value for value in values]

    def differentiate(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.scalars, strict=True)
        values = [scalar if x is None else x for x, scalar in saved]
        grads = _as_tuple(backward_operation(*output_grads, *values))
        without_gradient = list(forward_parameters)[len(grads) :]
        for parameter, is_needed in zip(without_gradient, ctx.needs_input_grad[len(grads) :], strict=False):
            if is_needed:
                raise RuntimeError(f"backward of {name} returns no gradient for {parameter}: detach it")
        return *grads, *(None for _ in without_gradient)

    operation.register_autograd(differentiate, setup_context=save)


def _register(name: str, function: Callable[..., Any]) -> Any:
    """Registers an operation whose fake implementation is `function` without its launches."""

    def fake(*arguments: Any, **keywords: Any) -> Any:
        token = _shapes_only.set(True)
        try:
            return function(*arguments, **keywords)
        except TypeError as error:
            if "SymInt" not in str(error):
                raise
            raise TypeError(
                f"{name} is traced with symbolic sizes: pass one that picks a kernel as int(x.shape[-1])"
            ) from error
        finally:
            _shapes_only.reset(token)

    operation = torch.library.custom_op(name, function, mutates_args=())
    operation.register_fake(fake)
    return operation


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


@functools.cache
def _signature(kernel: Any) -> tuple[list[str], Requirements]:
    """Returns a kernel's parameter names, and what its blocks need of the GPU and the arguments."""
    from fused_softmax.runtime.compiling.lowering import parameter_names

    names = parameter_names(kernel)
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(
            f"kernel has several parameters named {repeated[0]}: T.prim_func confuses those that share an "
            "annotation object or are assigned to one variable, so decorate it with blocks.kernel"
        )
    return names, Requirements.of(kernel)
