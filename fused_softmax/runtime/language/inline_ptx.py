"""Inline PTX in a TileLang program. TileLang neither analyses it nor adds fences around it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T
from tvm import tirx

from fused_softmax.runtime.cache.digests import digest
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


class _OperandType(NamedTuple):
    c_type: str
    constraint: str  # the letter for its kind of register


_OPERAND_TYPES = {
    "int32": _OperandType("int", "r"),
    "uint32": _OperandType("unsigned", "r"),
    "bool": _OperandType("int", "r"),
    "float32": _OperandType("float", "f"),
    "int64": _OperandType("long long", "l"),
    "uint64": _OperandType("unsigned long long", "l"),
}
_TENSOR_MAP_TYPES = {"float16": 6, "bfloat16": 9}  # CUtensorMapDataType
_TENSOR_MAP_SWIZZLES = {64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a line
_NO_INTERLEAVE = 0  # CUtensorMapInterleave
_L2_PROMOTION_128 = 2  # CUtensorMapL2promotion
_ZERO_FILL = 0  # CUtensorMapFloatOOBfill


@dataclass(frozen=True)
class Registers:
    """`count` elements of a local buffer, as one operand of `asm`.

    `access` is inline assembly's own modifier: "" to read them, "=" to write them, or "+" for both.
    """

    buffer: Buffer
    count: int
    first: Expr = 0
    access: str = ""


class _Binding(NamedTuple):
    """One entry in the operand lists of a C++ `asm` statement."""

    placeholder: str  # what follows the `$` that stands for it
    code: str  # such as `"r"(x0)`
    is_output: bool


class _Operand(NamedTuple):
    """An operand of `asm`, as it passes through the device function that holds the statement."""

    parameter: str
    argument: Expr
    bindings: list[_Binding]


def asm(text: str, *operands: Expr | Registers, result: str = "", pure: bool = False) -> Expr:
    """Emits PTX. Returns its result, if `result` gives that a dtype.

    In `text`, `$0` is the first operand and `$r` the result. A bool arrives as 0 or 1. Unless the PTX is
    `pure`, the compiler keeps it in order with other assembly and with memory accesses.
    """
    passed = [_operand(number, operand) for number, operand in enumerate(operands)]
    name, source = _device_function(text, passed, result, pure)
    value = T.alloc_var(result) if result else None
    with T.attr(0, "pragma_import_c", tirx.StringImm(source)):
        call = T.call_extern(result or "handle", name, *(operand.argument for operand in passed))
        if value is None:
            return T.evaluate(call)
        T.buffer_store(value, call, [0])
    return value[0]


def _operand(number: int, operand: Expr | Registers) -> _Operand:
    name = f"x{number}"
    if isinstance(operand, Registers):
        c_type, constraint = _OPERAND_TYPES[str(operand.buffer.dtype)]
        pointer = T.access_ptr(operand.buffer[operand.first], "rw", operand.count)
        codes = [f'"{operand.access}{constraint}"({name}[{at}])' for at in range(operand.count)]
        bindings = [_Binding(str(number), code, is_output=operand.access != "") for code in codes]
        return _Operand(f"{c_type}* {name}", pointer, bindings)

    value = tirx.const(operand) if isinstance(operand, int | float) else operand
    if value.dtype == "handle":
        c_type = "const CUtensorMap&"
        code = f'"l"(&{name})'
    else:
        c_type, constraint = _OPERAND_TYPES[str(value.dtype)]
        code = f'"{constraint}"({name})'
    return _Operand(f"{c_type} {name}", value, [_Binding(str(number), code, is_output=False)])


def _device_function(text: str, operands: list[_Operand], result: str, pure: bool) -> tuple[str, str]:
    """Returns the name and the source of a function that holds the `asm` statement."""
    bindings = [binding for operand in operands for binding in operand.bindings]
    if result:
        c_type, constraint = _OPERAND_TYPES[result]
        statement = _asm_statement(text, [_Binding("r", f'"={constraint}"(r)', True), *bindings], pure)
        body = f"{c_type} r; {statement} return r;"
    else:
        c_type = "void"
        body = _asm_statement(text, bindings, pure)
    parameters = [operand.parameter for operand in operands]
    name = f"ptx_{digest(parameters, body)[:12]}"  # equal functions get one name, and are defined once
    definition = f"TL_DEVICE {c_type} {name}({', '.join(parameters)}) {{ {body} }}"
    return name, f"#ifndef {name}\n#define {name} {name}\n{definition}\n#endif\n"


def _asm_statement(text: str, bindings: list[_Binding], pure: bool) -> str:
    outputs = [each for each in bindings if each.is_output]
    inputs = [each for each in bindings if not each.is_output]

    def numbered(placeholder: re.Match[str]) -> str:
        """C++ numbers the bindings from %0, with the outputs first."""
        positions = [at for at, each in enumerate(outputs + inputs) if each.placeholder == placeholder[1]]
        return ", ".join(f"%{at}" for at in positions)

    code = re.sub(r"\$(\d+|r)", numbered, text)
    lists = " : ".join(", ".join(each.code for each in side) for side in (outputs, inputs))
    if pure:
        return f'asm("{code}" : {lists});'
    return f'asm volatile("{code}" : {lists} : "memory");'


def opaque(value: Expr) -> Expr:
    """Returns an integer that is computed here: not before a loop around it, nor again in a later one."""
    dtype = str(getattr(value, "dtype", "int32"))
    bits = 64 if dtype.endswith("64") else 32
    return asm(f"mov.b{bits} $r, $0;", value, result=dtype)


def pinned(value: Expr) -> Expr:
    """Like `opaque`, but ptxas cannot see through it either. All lanes of a warp must pass one value."""
    return settled(T.shfl_sync(value, 0))


def global_address(tensor: Buffer, *index: Expr) -> Expr:
    return T.reinterpret(T.address_of(tensor[index]), "uint64")


def shared_address(buffer: Buffer) -> Expr:
    """Returns the byte address at which a buffer in shared memory starts."""
    return T.call_extern("int32", "smem_ptr_to_uint", buffer.access_ptr("rw"))


def load_shared(address: Expr, target: Registers) -> None:
    asm(f"ld.shared.v{target.count}.b32 {{$0}}, [$1];", target, address)


def store_shared(address: Expr, source: Registers) -> None:
    asm(f"st.shared.v{source.count}.b32 [$0], {{$1}};", address, source)


def tensor_map(tensor: Buffer, box: tuple[Expr, ...]) -> Expr:
    """Returns an operand for TMA, which the host encodes. A row of the `box` is one swizzled line."""
    element_bytes = tensor.dtype.bytes
    rank = len(box)
    # The driver counts axes from the innermost.
    extents = tensor.shape[::-1]
    strides = [T.cast(stride, "int64") * element_bytes for stride in tensor.strides[::-1]]
    steps = [1] * rank
    modes = (_NO_INTERLEAVE, _TENSOR_MAP_SWIZZLES[box[-1] * element_bytes], _L2_PROMOTION_128, _ZERO_FILL)
    dtype = _TENSOR_MAP_TYPES[str(tensor.dtype)]
    return T.create_tma_descriptor(dtype, rank, tensor.data, *extents, *strides, *box[::-1], *steps, *modes)
