"""Prints the expressions of a lowered CPU program as C++."""

import math
from typing import Any

from tilelang import tvm

from fused_softmax.runtime.compiling.cpp_writer import CppWriter, without_parentheses

tirx = tvm.tirx

_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double", "handle": "void*"}
_C_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_INFIX_NODES = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.Div: "/",
    tirx.Mod: "%",
    tirx.EQ: "==",
    tirx.NE: "!=",
    tirx.LT: "<",
    tirx.LE: "<=",
    tirx.GT: ">",
    tirx.GE: ">=",
    tirx.And: "&&",
    tirx.Or: "||",
}
_INFIX_CALLS = {
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
}
_ORDERINGS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_FLOAT_REMAINDERS = {"float32": "fmodf", "float64": "fmod"}
_EXTREMES = {tirx.Min: "<", tirx.Max: ">"}  # the comparison under which the first operand wins


class UnsupportedOnCpu(NotImplementedError):
    def __init__(self, subject: object) -> None:
        super().__init__(f"a CPU program cannot have {subject}")


def c_type(dtype: object) -> str:
    if str(dtype) not in _C_TYPES:
        raise UnsupportedOnCpu(f"a value of {dtype}: use float32, or in the library's own code `stored_as`")
    return _C_TYPES[str(dtype)]


def call_name(call: Any) -> str:
    """Returns "shift_left" for a call of TIR's built-in `tirx.shift_left`."""
    return call.op.name.rpartition(".")[2]


def nodes_in(root: Any) -> list[Any]:
    """Returns every node of a statement or an expression."""
    nodes: list[Any] = []
    tirx.stmt_functor.post_order_visit(root, nodes.append)
    return nodes


class ExpressionPrinter:
    """Every operation gets parentheses. Printing one may first write statements that its operands need."""

    def __init__(self, writer: CppWriter) -> None:
        self._writer = writer
        self._names: dict[Any, str] = {}  # by TIR variable
        self._array_types: dict[Any, str] = {}  # the element's dtype, likewise
        self._selections: list[str] = []  # the conditions of the `?:` around what is being printed

    def declare(self, variable: Any, array_of: object = None) -> str:
        """Gives a variable its name. For an array or a pointer, `array_of` is the elements' dtype."""
        self._names[variable] = self._writer.new_name(variable.name or "v")
        if array_of is not None:
            self._array_types[variable] = str(array_of)
        return self._names[variable]

    def element(self, access: Any) -> str:
        """Returns the array element of a `BufferLoad` or a `BufferStore`."""
        buffer = access.buffer
        (index,) = access.indices  # lowering has flattened every buffer
        array = self._names[buffer.data]
        if self._array_types.get(buffer.data) != str(buffer.dtype):
            array = f"(({c_type(buffer.dtype)}*){array})"
        return f"{array}[{self.code(index)}]"

    def code(self, node: Any) -> str:
        kind = type(node)
        if isinstance(node, tirx.Var):
            return self._names[node]
        if kind is tirx.IntImm:
            return str(node.value) if node.dtype == "int32" else f"({c_type(node.dtype)}){int(node.value)}"
        if kind is tirx.FloatImm:
            return _float_literal(node)
        if kind is tirx.BufferLoad:
            return self.element(node)
        if kind is tirx.Mod and str(node.dtype) in _FLOAT_REMAINDERS:
            return self._function_call(_FLOAT_REMAINDERS[str(node.dtype)], [node.a, node.b])
        if kind in _INFIX_NODES:
            return f"({self.code(node.a)} {_INFIX_NODES[kind]} {self.code(node.b)})"
        if kind in _EXTREMES:
            a = self._named(node.a)
            b = self._named(node.b)
            return f"(({a}) {_EXTREMES[kind]} ({b}) ? ({a}) : ({b}))"
        if kind is tirx.Not:
            return f"!{self.code(node.a)}"
        if kind is tirx.Cast:
            value = self.code(node.value)
            return value if node.value.dtype == node.dtype else f"(({c_type(node.dtype)}){value})"
        if kind is tirx.Select:
            return self._select(node)
        if kind is tirx.Let:
            self.bind(node.var, node.value)
            return self.code(node.body)
        if kind is tirx.Call:
            return self._call(node)
        raise UnsupportedOnCpu(kind.__name__)

    def bind(self, variable: Any, value: Any) -> None:
        """Writes the definition of a variable that never changes."""
        code = self.code(value)
        self._writer.line(f"{c_type(variable.dtype)} {self.declare(variable)} = {code};")

    def _named(self, node: Any) -> str:
        """Returns a name or a literal for a value that is used twice, so that it is computed once."""
        code = self.code(node)
        is_bare_literal = isinstance(node, tirx.FloatImm) or code.lstrip("-").isdecimal()
        if is_bare_literal:
            return code
        return self._temporary(node, code)

    def _temporary(self, node: Any, code: str) -> str:
        arrays = {each.buffer.data for each in nodes_in(node) if isinstance(each, tirx.BufferLoad)}
        return self._writer.named(code, c_type(node.dtype), arrays)

    def _select(self, node: Any) -> str:
        condition = self.code(node.condition)
        branches = []
        for holds, value in ((condition, node.true_value), (f"!({condition})", node.false_value)):
            self._selections.append(holds)
            branches.append(self.code(value))
            self._selections.pop()
        if _is_pick(node):
            return f"isa::pick({condition}, {branches[0]}, {branches[1]})"
        return f"({condition} ? {branches[0]} : {branches[1]})"

    def _call(self, node: Any) -> str:
        name = call_name(node)
        operands = list(node.args)
        if name in ("call_extern", "call_pure_extern"):
            return self._function_call(operands[0].value, operands[1:])
        if name in _INFIX_CALLS:
            return f"({self.code(operands[0])} {_INFIX_CALLS[name]} {self.code(operands[1])})"
        if name == "bitwise_not":
            return f"(~{self.code(operands[0])})"
        if name == "isnan":
            return f"({self.code(operands[0])} != {self.code(operands[0])})"
        if name == "address_of":
            return f"(&({self.element(operands[0])}))"
        if name == "reinterpret":
            # Reading it through a pointer would keep the loop around it from being vectorised.
            value = f"({c_type(operands[0].dtype)}){self.code(operands[0])}"
            return f"bit_cast<{c_type(node.dtype)}>({value})"
        if name == "large_uint_imm":
            low, high = operands
            return f"({c_type(node.dtype)}){high.value << 32 | low.value}"
        if name == "if_then_else":
            return self._if_then_else(node)
        if name == "ret":
            return f"return {self.code(operands[0])}"
        raise UnsupportedOnCpu(f"a call of {node.op.name}")

    def _function_call(self, function: str, arguments: list[Any]) -> str:
        if function == "exp2f" and isinstance(arguments[0], tirx.Mul):  # so that the product is always fused
            function, arguments = "exp2_scaled<float>", [arguments[0].a, arguments[0].b]
        return f"{function}({', '.join(self.code(each) for each in arguments)})"

    def _if_then_else(self, node: Any) -> str:
        """Only the chosen value may be computed, with its temporaries: it may guard a load."""
        writer = self._writer
        result = writer.new_name("condval")
        condition = self.code(node.args[0])
        first_opening = f"if ({condition}) {{"
        second_opening = "} else {"
        if self._selections:  # these statements come before the `?:`, so they must test its condition too
            reached = " && ".join(f"({each})" for each in self._selections)
            first_opening = f"if ({reached} && ({condition})) {{"
            second_opening = f"}} else if ({without_parentheses(reached)}) {{"
        writer.line(f"{c_type(node.dtype)} {result};")
        with writer.block(first_opening, closing=None):
            writer.line(f"{result} = {self.code(node.args[1])};")
        with writer.block(second_opening):
            writer.line(f"{result} = {self.code(node.args[2])};")
        return result


def _is_pick(select: Any) -> bool:
    """Whether a comparison of floats chooses between floats that are at hand, which `pick` does best."""
    comparison = select.condition
    if type(comparison) not in _ORDERINGS or not select.dtype == comparison.a.dtype == "float32":
        return False

    def is_at_hand(value: Any) -> bool:
        is_compared = any(tvm.ir.structural_equal(value, each) for each in (comparison.a, comparison.b))
        return is_compared or isinstance(value, tirx.Var | tirx.FloatImm)

    return is_at_hand(select.true_value) and is_at_hand(select.false_value)


def _float_literal(node: Any) -> str:
    """A literal has 7 digits, as in TileLang's CUDA. A program that needs more passes the bits."""
    if math.isnan(node.value):
        return "NAN"
    if math.isinf(node.value):
        return "INFINITY" if node.value > 0 else "-INFINITY"
    return f"{node.value:e}f" if c_type(node.dtype) == "float" else f"{node.value:e}"
