"""`custom_op`: a PyTorch operation from the user's functions, with a gradient and a rule for `vmap`."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_softmax.checks import check_no_tangent
from fused_softmax.custom.launching import without_launches
from fused_softmax.runtime.pytorch.batching import stack_results
from fused_softmax.runtime.pytorch.dispatch import needs_gradient
from fused_softmax.runtime.pytorch.recording import Recorder
from fused_softmax.runtime.spec import Tensors
from fused_softmax.torch_internals import below_autograd, unregister, within_one_transform

# `torch.library.custom_op` takes the key "Autograd", for a kernel that `torch.func` refuses and that drops
# tangents. These keys come before it.
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta")
_libraries: dict[str, torch.library.Library] = {}  # by operation; a library's kernels last as long as it does


def custom_op(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Makes a `torch.library` operation of functions that `launch` your kernels.

    The operation works under autograd, `torch.compile(fullgraph=True)`, and `torch.func`'s `grad`, `vjp`,
    `jacrev` and `vmap`. Under `vmap` it is called once per sample, unless you give it a rule of your own with
    its `register_vmap`. It has no second derivative and no forward mode.

    Its schema is read from the functions' type annotations. Both functions allocate their results, fill them
    by `launch`, and change no argument. Run with `launch` doing nothing, they are their own fake
    implementations, so they must read no tensor's values.

    Args:
        name: "namespace::op". The backward function is registered as "namespace::op_backward".
        forward: A function from tensors and numbers to a tensor, or to a tuple of tensors.
        backward: A function that takes a gradient for each output, then the inputs, then the outputs. It
            returns the gradients of the first inputs, in order. Without it, the operation has no gradient.

    Returns:
        The operation, which is called like `forward`.

    Raises:
        TypeError: A function takes or returns a list of tensors. There is a `backward`, and `forward` has a
            keyword-only parameter. Or, at the first call that needs a gradient, `backward` has the wrong
            number of parameters.
        RuntimeError: In the backward pass, an input needs a gradient that `backward` does not return.
        NotImplementedError: An input has a forward-mode tangent, or a gradient is computed that the operation
            does not have.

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
    if backward is None:
        refusal = Recorder.refusing(name, f"{name} has no gradient: give custom_op a backward function")
        return _Operation(name, forward, refusal).definition
    parameters = inspect.signature(forward).parameters
    for parameter in parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY:
            raise TypeError(f"forward's parameter {parameter.name} is keyword-only: make it positional")
    gradient = _Gradient(name, list(parameters), backward)
    return _Operation(name, forward, Recorder(name, gradient.save, gradient.compute)).definition


class _Operation:
    """Registers one of the user's functions. `definition` is what `torch.library.custom_op` made of it."""

    def __init__(self, name: str, function: Callable[..., Any], recorder: Recorder) -> None:
        schema = torch.library.infer_schema(function, mutates_args=())
        if "Tensor[]" in schema or "Tensor?[]" in schema:
            raise TypeError(f"{name} has a list of tensors: pass them one by one, and return a tuple")
        self._name = name
        self._function = function
        self._recorder = recorder
        self.signature = inspect.signature(function)

        if name in _libraries:  # a notebook may define an operation again
            unregister(_libraries.pop(name))
        self.definition: Any = torch.library.custom_op(name, function, mutates_args=())
        self.definition.register_fake(self._fake)
        self.definition.register_vmap(self._one_by_one)
        namespace, _, own_name = name.partition("::")
        self._overload = pkgutil.resolve_name(f"torch:ops.{namespace}.{own_name}.default")
        _libraries[name] = torch.library.Library(namespace, "FRAGMENT")
        for key in _AUTOGRAD_KEYS:
            _libraries[name].impl(own_name, self._autograd_kernel, key, with_keyset=True)

    def _fake(self, *values: Any, **keywords: Any) -> Any:
        try:
            with without_launches():
                return self._function(*values, **keywords)
        except TypeError as error:
            if "SymInt" not in str(error):
                raise
            raise TypeError(
                f"{self._name} is traced with symbolic sizes: pass one that picks a kernel as "
                "int(x.shape[-1])"
            ) from error

    def _autograd_kernel(self, keyset: Any, /, *values: Any, **keywords: Any) -> Any:
        """Records the call at one level of `torch.func`, as the library's own ops do."""
        bound = self.signature.bind(*values, **keywords)
        bound.apply_defaults()  # the dispatcher leaves them out
        tensors = {name: x for name, x in bound.arguments.items() if isinstance(x, Tensor)}
        for name, x in tensors.items():
            check_no_tangent(name, x)
        run = below_autograd(self._overload, keyset, values, keywords)
        if not needs_gradient(tensors.values()):
            return run()
        with within_one_transform():
            return self._recorder.around(lambda _: run(), tensors, bound.arguments)(tensors)

    def _one_by_one(self, info: Any, in_dims: tuple[Any, ...], /, *values: Any, **keywords: Any) -> Any:
        """The rule for `vmap`. A kernel's tensors have a fixed rank, so it cannot take the whole batch."""

        def sample(pick: Callable[[Tensor], Tensor]) -> list[Any]:
            """Returns one call's arguments. `pick` gets each mapped tensor, with that dimension first."""
            pairs = zip(values, in_dims, strict=True)
            return [pick(x.movedim(dim, 0)) if isinstance(dim, int) else x for x, dim in pairs]

        results = stack_results(
            info.batch_size,
            call=lambda index: self._overload(*sample(lambda x: x[index]), **keywords),
            fake=lambda: self._fake(*sample(lambda x: x.new_empty(x.shape[1:])), **keywords),
        )
        return results, 0


class _Gradient:
    """Calls the user's `backward`, as an operation of its own, with what the forward call has saved."""

    def __init__(self, name: str, inputs: list[str], backward: Callable[..., Any]) -> None:
        self._name = name
        self._inputs = inputs  # the forward's parameters, in order
        own_name = f"{name}_backward"
        refusal = Recorder.refusing(own_name, f"{name} has no second derivative: detach its gradient")
        self._backward = _Operation(own_name, backward, refusal)

    def save(self, ctx: Any, inputs: dict[str, Any], results: Any) -> None:
        outputs = _as_tuple(results)
        count = len(self._backward.signature.parameters)
        if count != len(inputs) + 2 * len(outputs):
            raise TypeError(
                f"backward of {self._name} has {count} parameters: give it {len(outputs)} for the "
                f"outputs' gradients, {len(inputs)} for the inputs and {len(outputs)} for the outputs"
            )
        values = (*(inputs[name] for name in self._inputs), *outputs)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        ctx.scalars = [None if isinstance(value, Tensor) else value for value in values]

    def compute(self, ctx: Any, *output_grads: Tensor) -> Tensors:
        saved = zip(ctx.saved_tensors, ctx.scalars, strict=True)
        values = [scalar if x is None else x for x, scalar in saved]
        returned = _as_tuple(self._backward.definition(*output_grads, *values))
        grads = dict(zip(self._inputs, returned, strict=False))
        for name in ctx.needed:
            if name not in grads:
                raise RuntimeError(f"backward of {self._name} returns no gradient for {name}: detach it")
        return grads


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
