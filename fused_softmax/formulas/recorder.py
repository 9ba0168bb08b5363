"""Symbolic tensors, and the record of the elementwise ATen operations that a function applies to them.

An operation on real tensors alone is not recorded: PyTorch runs it as usual.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from fused_softmax.checks import FLOATS, check_dtype, check_tensor
from fused_softmax.formulas.rewrites import REWRITES
from fused_softmax.formulas.steps import ARITHMETIC, BITWISE, COMPARISONS, MAX_STEPS, REAL, Step
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.torch_internals import (
    make_wrapper_subclass,
    mutates_arguments,
    without_subclass_torch_function,
)

Run = Callable[[Callable[[], Any]], Any]  # calls a function that operates on symbols alone

SIGNED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_DTYPES = (*FLOATS, torch.bool, torch.uint8, *SIGNED_INTEGERS)
_MAX_MULTIPLIED_POWER = 8  # up to it, products are quicker than pow
_SYNONYMS = {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "sgn": "sign"}
_SYNONYMS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_SYNONYMS |= {f"i{name}": _SYNONYMS[name] for name in ("lshift", "rshift", "and", "or", "xor")}
_COPIES = ("to_copy", "clone", "alias", "squeeze")
_FILLS = ("new_zeros", "zeros_like", "new_ones", "ones_like", "new_full", "full_like")


class Symbol(Tensor):
    """A traced value: the result of `step` in its `recorder`. It has a shape and a dtype, but no elements."""

    recorder: "Recorder"
    step: int
    is_read_only = False  # another tensor shares its elements, and would not see them change
    is_number = False  # it stands for a Python float, and so widens nothing

    @classmethod
    def of(cls, recorder: "Recorder", shape: Sequence[int], dtype: torch.dtype) -> Any:
        symbol: Any = make_wrapper_subclass(cls, shape, dtype=dtype, device=recorder.device)
        symbol.recorder = recorder
        return symbol

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a traced {self.dtype}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_torch_function():
            return symbols_in(args, kwargs)[0].recorder.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return symbols_in(args, kwargs)[0].recorder.dispatch(func, args, kwargs or {})


def symbols_in(args: Any, kwargs: Any) -> list[Symbol]:
    values = (*args, *(kwargs or {}).values())
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [value for value in flat if isinstance(value, Symbol)]


def operation_name(func: Any) -> str:
    """Returns "add" for any overload of ATen's `add` or `add_`."""
    return func.overloadpacket.__name__.strip("_")


class Recorder(ABC):
    """Records a function's steps. `name` is the function's, for errors."""

    manual: ClassVar[str]  # the page that lists the operations that can be compiled

    def __init__(self, name: str, device: torch.device, run: Run) -> None:
        self.name = name
        self.device = device
        self.steps: list[Step] = []
        self._run = run
        self._is_differentiated = torch.is_grad_enabled()

    @abstractmethod
    def record(self, op: str, dtype: torch.dtype, *operands: int, like: Sequence[Any] = ()) -> Symbol:
        """Appends an elementwise step, and returns its symbol, to which the values `like` broadcast."""

    @abstractmethod
    def common_dtype(self, *values: Any) -> torch.dtype:
        """Returns the dtype to which an operation promotes these symbols and Python numbers."""

    @abstractmethod
    def _symbol_for(self, tensor: Tensor) -> Symbol:
        """Returns the symbol of a real tensor that the function reads."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records a PyTorch function that has a symbol among its arguments."""
        args = [self._symbolic(value) for value in args]
        kwargs = {key: self._symbolic(value) for key, value in kwargs.items()}
        result = self._call_on_symbols(func, args, kwargs)
        if self._is_differentiated and not torch.is_grad_enabled():
            return self._without_gradient(result)
        return result

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records an ATen operation, or else those that PyTorch decomposes it into."""
        name = operation_name(func)
        in_place = mutates_arguments(func)
        if in_place and ("out" in kwargs or getattr(args[0], "is_read_only", True)):
            self.refuse(f"{name} into a tensor", "assign the result to a variable")
        args = [self._operand(value) for value in args]
        if any(isinstance(value, Tensor) and not isinstance(value, Symbol) for value in args):
            what = f"an operation that makes a tensor of its own, for {name}"  # as one_hot does
            self.refuse(what, f"write it with those that {self.manual} lists")
        result = self._apply(_SYNONYMS.get(name, name), *args, **kwargs)
        if result is None:
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            self.refuse(f"the operation {name}", f"write it with those that {self.manual} lists")
        if in_place:
            args[0].step = self.step_of(result, args[0].dtype)
        return args[0] if in_place else result

    def step_of(self, value: Any, dtype: torch.dtype) -> int:
        """Returns the index of a step that gives `value` in `dtype`, which is recorded if need be."""
        value = self._operand(value)
        if isinstance(value, float | int):
            return self._append("constant", dtype, (), number_in(dtype, value))
        return value.step if value.dtype == dtype else self._append("cast", dtype, (value.step,))

    def _call_on_symbols(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.where and len(args) == 3:  # PyTorch would make a tensor of each number
            return self.dispatch(torch.ops.aten.where.self, args, {})
        return self._run(functools.partial(_without_symbols_own_hook, func, *args, **kwargs))

    def _without_gradient(self, result: Any) -> Any:
        """Returns the result of a call that the function has made under `torch.no_grad`."""
        if isinstance(result, Symbol) and result.is_floating_point() and hasattr(result, "step"):
            return self.record("detach", result.dtype, result.step, like=[result])
        return result

    def _symbolic(self, value: Any) -> Any:
        """Returns a real tensor as a symbol. So too a number that a compiled program learns as it runs."""
        if isinstance(value, torch.SymInt):
            return self._symbolic(torch.full((), value, dtype=torch.int64, device=self.device))  # type: ignore[call-overload]
        if isinstance(value, torch.SymFloat):  # PyTorch's compiler would fix a fill's value, but not a factor
            one = torch.ones((), dtype=torch.float64, device=self.device)
            symbol = self._symbolic(one * value)  # type: ignore[operator]
            symbol.is_number = True
            return symbol
        if isinstance(value, Symbol) or not isinstance(value, Tensor):
            return value
        symbol = self._symbol_for(value)
        symbol.is_read_only = True
        return symbol

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        """Validates a real tensor, and returns it on the recorder's device."""
        check_tensor(name, tensor)
        check_dtype(name, tensor.dtype, _DTYPES)
        if tensor.dim() and tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}: move it to {self.device}, where the input is")
        return on_device(tensor, self.device)

    def _operand(self, value: Any) -> Any:
        """Returns an ATen operation's argument. A real tensor here is a number that PyTorch has wrapped."""
        if isinstance(value, Tensor) and not isinstance(value, Symbol) and value.numel() == 1:
            return value.item()
        return value

    def _apply(self, op: str, *args: Any, **options: Any) -> Any:
        """Records one ATen operation. Returns None if it is unknown."""
        if op in ("local_scalar_dense", "is_nonzero", "item"):
            self.refuse("a branch or Python number that depends on its arguments", "use torch.where, & and |")
        if op in _COPIES or op in _FILLS:
            return self._convert(_new_value(op, args), options.get("dtype") or args[0].dtype, like=args[0])
        if op in REWRITES:
            return REWRITES[op](*args, **options)
        dtype = self.common_dtype(*args)
        rounding = options.pop("rounding_mode", None)
        if rounding == "floor":
            return REWRITES["floor_divide"](*args)
        if rounding is not None and dtype.is_floating_point:
            return torch.div(*args).trunc()
        if rounding is not None:
            op = "quotient"
        alpha = options.pop("alpha", 1)
        if alpha != 1:
            args = (args[0], args[1] * alpha)
        if op == "pow" and type(args[1]) is int and 0 < args[1] <= _MAX_MULTIPLIED_POWER:
            return math.prod([args[0]] * args[1])

        if op == "where":
            dtype = self.common_dtype(*args[1:])
            branches = [self.step_of(branch, dtype) for branch in args[1:]]
            return self.record(op, dtype, self.step_of(args[0], torch.bool), *branches, like=args)
        if options or op not in (*REAL, *ARITHMETIC, *BITWISE, *COMPARISONS, "quotient"):
            return None
        if op in BITWISE and dtype.is_floating_point:
            raise TypeError(f"{self.name} applies {op} to a float: put comparisons in parentheses")
        if op in REAL and op != "pow" and not dtype.is_floating_point:
            dtype = torch.float32
        steps = [self.step_of(value, dtype) for value in args]
        return self.record(op, torch.bool if op in COMPARISONS else dtype, *steps, like=args)

    def _convert(self, value: Any, dtype: torch.dtype, like: Symbol) -> Symbol:
        check_dtype(f"a conversion in {self.name}", dtype, _DTYPES)
        return self.record("cast", dtype, self.step_of(value, dtype), like=[like])

    def _append(self, op: str, dtype: torch.dtype, operands: tuple[int, ...], value: float = 0) -> int:
        if len(self.steps) == MAX_STEPS:
            self.refuse(f"over {MAX_STEPS} operations", "compute a part of it outside, such as a table")
        self.steps.append(Step(op, dtype_name(dtype), operands, value))
        return len(self.steps) - 1

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise NotImplementedError(f"{self.name} uses {what}, which cannot be compiled: {remedy}")


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a tensor that is on `device`, or has no dimensions, on `device`."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu:  # PyTorch passes such a factor by value, where a copy could not be captured in a graph
        return torch.ones((), dtype=tensor.dtype, device=device) * tensor
    return tensor.to(device)


def number_in(dtype: torch.dtype, value: float) -> float:
    """Returns a constant as a program stores it. A boolean is 0 or 1."""
    if dtype.is_floating_point:
        return float(value)
    return int(bool(value)) if dtype == torch.bool else int(value)


def _new_value(op: str, args: tuple[Any, ...]) -> Any:
    """Returns what a copy or a fill puts in its new tensor."""
    if op in _COPIES:
        return args[0]
    if op in ("new_full", "full_like"):
        return args[-1]
    return 1 if op in ("new_ones", "ones_like") else 0


def _without_symbols_own_hook(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_subclass_torch_function():
        return func(*args, **kwargs)
