"""Writes a program's steps as formulas, with Python's operators."""

from dataclasses import dataclass

from fused_softmax.formulas.steps import COMPARISONS
from fused_softmax.rows.programs.program import Builder


@dataclass(frozen=True, eq=False)
class Node:
    """A step, with Python's operators, which append further steps."""

    algebra: "Algebra"
    index: int

    def __add__(self, other: "Operand") -> "Node":
        return self.algebra.apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return self.algebra.apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return self.algebra.apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        if isinstance(other, int) and abs(other) == 1:
            return self if other == 1 else -self
        return self.algebra.apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return self.algebra.apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return self.algebra.apply("div", other, self)

    def __neg__(self) -> "Node":
        return self.algebra.apply("neg", self)

    def __gt__(self, other: "Operand") -> "Node":
        return self.algebra.apply("gt", self, other)

    def __eq__(self, other: "Operand") -> "Node":  # type: ignore[override]
        return self.algebra.apply("eq", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Node | float


class Algebra:
    """Appends steps to a program. Their floats are float32: its widest float decides a kernel's."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def input(self, index: int, dtype: str, has_columns: bool = True) -> Node:
        return Node(self, self.builder.add("input" if has_columns else "row_input", dtype, value=index))

    def real(self, number: float) -> Node:
        """Returns a constant, which is compiled in."""
        return Node(self, self.builder.add("constant", "float32", value=float(number)))

    def number(self, number: float) -> Node:
        """Returns a number that the kernel gets at run time."""
        return Node(self, self.builder.add("number", "float32", value=float(number)))

    def count(self) -> Node:
        """Returns the number of columns, as a float."""
        return self.apply("cast", Node(self, self.builder.add("count", "int64")))

    def where(self, condition: Node, yes: Operand, no: Operand) -> Node:
        return self.apply("where", condition, yes, no)

    def sum(self, elements: Node) -> Node:
        return self.apply("sum", elements)

    def apply(self, op: str, *operands: Operand) -> Node:
        indices = [(each if isinstance(each, Node) else self.real(each)).index for each in operands]
        return Node(self, self.builder.add(op, "bool" if op in COMPARISONS else "float32", *indices))
