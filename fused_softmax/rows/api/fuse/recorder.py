"""Traces a function of rows into a program. Its symbols have the shapes and dtypes of PyTorch's results."""

import functools
import inspect
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from fused_softmax.formulas.recorder import Recorder, Run, Symbol, number_in, operation_name
from fused_softmax.formulas.steps import Step
from fused_softmax.rows.api.fuse.axes import COLUMNS, Axes, End
from fused_softmax.rows.api.fuse.operations import OPERATIONS
from fused_softmax.rows.api.fuse.trace import Returned, Source, Trace, View, stored_dtype
from fused_softmax.rows.plan.fused import broadcast_shape, result_shape
from fused_softmax.rows.programs.program import Builder, Result
from fused_softmax.rows.programs.tangent import KEEPS_TANGENT
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.torch_internals import without_subclass_torch_function

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[3])
_VIEWS_OF_MEMORY = ("as_strided", "detach")  # PyTorch cannot take these for us: they mean more than a shape


class RowSymbol(Symbol):
    end: End
    source: Source | None = None  # for an input, or a view of one


class RowRecorder(Recorder):
    """Records one call. `tensors` gets the real tensors that the function reads, arguments first."""

    manual = "docs/fuse-rows.md"

    def __init__(self, name: str, device: torch.device, run: Run) -> None:
        super().__init__(name, device, run)
        self.tensors: list[Tensor] = []
        self._axes = Axes()
        self._inputs: list[RowSymbol] = []
        self._captured: dict[int, RowSymbol] = {}  # by the tensor's id
        self._reduced: list[RowSymbol] = []
        self._numbers: dict[tuple[int, torch.dtype], int] = {}  # the step of a user's float, by its id
        self._floats: list[float] = []  # those that the function has passed, which keeps their ids apart
        self._caller: FrameType | None = None
        self._given: Sequence[Any] = ()  # the arguments of the function's current operation

    def argument(self, name: str, tensor: Tensor) -> RowSymbol:
        """Returns the symbol that the function gets in place of a tensor."""
        checked = self._checked(name, tensor)
        self.tensors.append(tensor)
        with without_subclass_torch_function():
            return self._input(Source(len(self.tensors) - 1), checked.shape, checked.dtype)

    def finish(self, returned: Sequence[Any]) -> Trace:
        """Ends the record, with the tensors that the function has returned."""
        with without_subclass_torch_function():
            symbols = [self._symbolic(value) for value in returned]
            self._place_unreduced(symbols)
            inputs = [x for x in self._inputs if self._missing(x) is not None]
            whole = self._whole_shape(inputs)
            builder, moved = self._built(inputs)
            results = []
            for x in symbols:
                has_columns = self._check_result(x, whole) or builder.has_columns[moved[x.step]]
                results.append(Result(moved[x.step], dtype_name(stored_dtype(x.dtype)), has_columns))
            sources = [x.source._replace(missing=self._missing(x)) for x in inputs]  # type: ignore[union-attr, arg-type]
            shapes = [
                Returned.like(x, result_shape(each, whole)) for x, each in zip(symbols, results, strict=True)
            ]
        return Trace(builder.finish(results).encode(), self.device, sources, shapes)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._caller is not None:  # a rewrite is at work
            return super().call(func, args, kwargs)
        self._caller = inspect.currentframe()
        self._given = (*args, *kwargs.values())
        try:
            return super().call(func, args, kwargs)
        finally:
            self._caller = None
            self._given = ()

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operation_name(func)
        if func.namespace != "aten":
            self.refuse(f"the operation {func.namespace}::{name}", "write it with PyTorch's own")
        if func.is_view or name in OPERATIONS:
            decomposed = func.decompose(*args, **kwargs)  # inference mode leaves composite operations whole
            if decomposed is not NotImplemented:
                return decomposed
        if func.is_view and args[0].source is not None and name not in _VIEWS_OF_MEMORY:
            return self._view_of_input(args[0], View(func, args[1:], kwargs))
        result = super().dispatch(func, args, kwargs)
        if func.is_view:
            args[0].is_read_only = result.is_read_only = True
        return result

    def record(self, op: str, dtype: torch.dtype, *operands: int, like: Sequence[Any] = ()) -> RowSymbol:
        symbols = [value for value in like if isinstance(value, RowSymbol)]
        shapes = [tuple(x.shape) for x in symbols]
        shape = broadcast_shape(shapes)
        ends = [x.end for x in symbols if not _is_single(x)] or [COLUMNS]
        if shape is None or not all(self._axes.align(ends[0], end) for end in ends[1:]):
            what = f"{op} on the shapes {' and '.join(map(str, shapes))}, whose rows do not line up"
            self.refuse(what, "reduce with keepdim=True, or add the columns' dimension with [..., None]")
        return self.symbol(self._append(op, dtype, operands), shape, dtype, ends[0])

    def record_along_rows(self, op: str, dtype: torch.dtype, x: RowSymbol, dim: Any, *more: int) -> int:
        """Appends a step that works along the rows of `x`, which `dim` must name. Returns its index."""
        dims = list(dim) if isinstance(dim, list | tuple) else [] if dim is None else [dim]
        is_last = dims in ([-1], [max(x.dim() - 1, 0)]) or (not dims and x.dim() <= 1)
        if not (is_last and self.ends_at_columns(x)):
            self.refuse(f"{op} across rows", "work along the rows with dim=-1, and combine rows outside")
        self._reduced.append(x)
        return self._append(op, dtype, (x.step, *more))

    def ends_at_columns(self, x: RowSymbol) -> bool:
        """Notes that the last dimension of `x` is the columns. Returns False if it is known not to be."""
        return _is_single(x) or self._axes.align(x.end, COLUMNS)

    def end_of_expanded(self, x: RowSymbol) -> End:
        """Returns the end of an expansion of `x`. A single value has none of its own."""
        return self._axes.new_end() if _is_single(x) else x.end

    def symbol(self, step: int, shape: Sequence[int], dtype: torch.dtype, end: End) -> RowSymbol:
        symbol = RowSymbol.of(self, shape, dtype)
        symbol.step = step
        symbol.end = end
        return symbol

    def common_dtype(self, *values: Any) -> torch.dtype:
        """As in PyTorch, a tensor without dimensions, and even more so a number, only changes the kind."""
        tensors = [x for x in values if isinstance(x, Symbol) and not x.is_number]
        numbers = [
            0.0 if isinstance(x, Symbol) else x for x in values if not any(x is each for each in tensors)
        ]
        tiers = (
            [x.dtype for x in tensors if x.dim() > 0],
            [x.dtype for x in tensors if x.dim() == 0],
            [_dtype_of_number(x) for x in numbers if isinstance(x, int | float)],
        )
        promoted = [functools.reduce(torch.promote_types, dtypes) for dtypes in tiers if dtypes]
        return max(promoted, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))

    def step_of(self, value: Any, dtype: torch.dtype) -> int:
        """A Python number is a run-time value. Uses of one float object share a step, and so their work."""
        value = self._operand(value)
        if not isinstance(value, float | int):
            return super().step_of(value, dtype)
        own = next((each for each in self._given if type(each) is float and repr(each) == repr(value)), None)
        if own is None:
            return self._append("number", dtype, (), number_in(dtype, value))
        self._floats.append(own)
        if (id(own), dtype) not in self._numbers:
            self._numbers[id(own), dtype] = self._append("number", dtype, (), number_in(dtype, value))
        return self._numbers[id(own), dtype]

    def refuse(self, what: str, remedy: str) -> NoReturn:
        """Raises the error for what cannot be fused, with the line of the user's code that has it."""
        place = ""
        frames = traceback.extract_stack(self._caller) if self._caller else []
        for frame in frames:
            if not any(Path(frame.filename).is_relative_to(library) for library in _LIBRARIES):
                place = f" ({frame.filename}, line {frame.lineno}: {frame.line})"
        raise NotImplementedError(f"{self.name} uses {what}{place}, which cannot be fused: {remedy}")

    def _apply(self, op: str, *args: Any, **options: Any) -> Any:
        if op in OPERATIONS:
            return OPERATIONS[op](self, *args, **options)
        divides = op in ("fmod", "remainder", "floor_divide") or options.get("rounding_mode") is not None
        if divides and not self.common_dtype(*args).is_floating_point:
            if isinstance(args[1], Symbol) or args[1] == 0:  # a kernel could not raise for a divisor of 0
                self.refuse("an integer division by a tensor or by 0", "convert the operands to floats")
        return super()._apply(op, *args, **options)

    def _symbol_for(self, tensor: Tensor) -> Symbol:
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self.argument(f"a tensor that {self.name} captures", tensor)
        return self._captured[id(tensor)]

    def _without_gradient(self, result: Any) -> Any:
        if isinstance(result, tuple) and result and isinstance(result[0], Symbol):
            return type(result)([self._without_gradient(each) for each in result])
        detached = super()._without_gradient(result)
        if detached is not result:
            self.steps[detached.step] = self.steps[detached.step]._replace(value=KEEPS_TANGENT)
        return detached

    def _input(self, source: Source, shape: Sequence[int], dtype: torch.dtype) -> RowSymbol:
        step = self._append("input", stored_dtype(dtype), (), len(self._inputs))
        if stored_dtype(dtype) != dtype:
            step = self._append("cast", dtype, (step,))
        symbol = self.symbol(step, shape, dtype, self._axes.new_end())
        symbol.source = source
        symbol.is_read_only = True
        self._inputs.append(symbol)
        return symbol

    def _view_of_input(self, x: RowSymbol, view: View) -> RowSymbol | list[RowSymbol]:
        """Any view of an input is another input."""
        assert x.source is not None
        source = x.source

        def viewed(like: Tensor, part: int | None) -> RowSymbol:
            return self._input(
                source._replace(views=(*source.views, view._replace(part=part))), like.shape, like.dtype
            )

        like = view.of(torch.empty(x.shape, dtype=x.dtype, device="meta"))
        if isinstance(like, Tensor):
            return viewed(like, None)
        return [viewed(each, part) for part, each in enumerate(like)]

    def _place_unreduced(self, results: Sequence[RowSymbol]) -> None:
        """Places the results that depend on no reduction: with columns if they have a dimension for them."""
        rank = max((x.dim() for x in self._reduced), default=max(x.dim() for x in results))
        for x in results:
            if self._missing(x) is None:
                self._axes.align(x.end, COLUMNS.moved_left(0 if x.dim() >= rank else 1))

    def _missing(self, x: RowSymbol) -> int | None:
        """Returns how many dimensions `x` lacks up to the columns, or None if it has no part in a result."""
        return 0 if _is_single(x) else self._axes.left_of_columns(x.end)

    def _placed_shape(self, x: RowSymbol) -> tuple[int, ...]:
        """Returns the shape of `x` with the columns last."""
        missing = self._missing(x) or 0
        return (*x.shape, *[1] * missing) if missing >= 0 else tuple(x.shape[:missing])

    def _whole_shape(self, inputs: Sequence[RowSymbol]) -> tuple[int, ...]:
        whole = broadcast_shape([(1,), *map(self._placed_shape, inputs)])
        if whole is None or any((x.shape[-1] if x.dim() else 1) != whole[-1] for x in self._reduced):
            shapes = ", ".join(str(tuple(x.shape)) for x in (*inputs, *self._reduced))
            self.refuse(f"rows of several numbers or lengths, in {shapes}", "fuse a function for each")
        return whole

    def _check_result(self, x: RowSymbol, whole: tuple[int, ...]) -> bool:
        """Refuses a result unless it has every row. Returns whether it has the columns too."""
        shape = self._placed_shape(x)
        rank = max(len(shape), len(whole))
        shape, whole = ((1,) * (rank - len(each)) + each for each in (shape, whole))
        if shape[:-1] != whole[:-1] or (shape[-1] != 1 and shape[-1] != whole[-1]):
            what = f"a result of shape {tuple(x.shape)} beside rows of shape {whole}"
            self.refuse(what, "return values for every row, and compute any other outside")
        return bool(shape[-1] != 1)

    def _built(self, inputs: Sequence[RowSymbol]) -> tuple[Builder, dict[int, int]]:
        """Returns the steps that use only `inputs`, now that those are placed, and each one's new index."""
        positions = {id(x): position for position, x in enumerate(inputs)}
        builder = Builder()
        moved: dict[int, int] = {}
        for index, step in enumerate(self.steps):
            if step.op == "input":
                x = self._inputs[int(step.value)]
                if id(x) not in positions:
                    continue
                has_columns = not _is_single(x) and self._placed_shape(x)[-1] != 1
                step = Step("input" if has_columns else "row_input", step.dtype, (), positions[id(x)])
            if all(operand in moved for operand in step.operands):
                operands = [moved[operand] for operand in step.operands]
                moved[index] = builder.add(step.op, step.dtype, *operands, value=step.value)
        return builder, moved


def _is_single(x: Tensor) -> bool:
    """Whether `x` has one element, and so fits any dimension."""
    return all(size == 1 for size in x.shape)


def _dtype_of_number(number: float) -> torch.dtype:
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else torch.int64
