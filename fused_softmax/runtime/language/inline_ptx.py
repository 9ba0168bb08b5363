"""Inline PTX in a TileLang program. TileLang neither analyses it nor adds fences around it."""

import re
from dataclasses import dataclass

import tilelang.language as T
from tvm import tirx

from fused_softmax.runtime.cache.disk import digest
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

# dtype -> (C type, constraint)
_KINDS = {
    **{"int32": ("int", "r"), "uint32": ("unsigned", "r"), "bool": ("int", "r"), "float32": ("float", "f")},
    **{"int64": ("long long", "l"), "uint64": ("unsigned long long", "l")},
}
_TENSOR_MAP_TYPES = {"float16": 6, "bfloat16": 9}  # CUtensorMapDataType
_TENSOR_MAP_SWIZZLES = {64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a line


@dataclass(frozen=True)
class Registers:
    """`count` elements of a local buffer. `access` is "" to read them, "=" to write them, or "+" for both."""

    buffer: Buffer
    count: int
    first: Expr = 0
    access: str = ""


def asm(text: str, *operands: Expr | Registers, result: str = "", pure: bool = False) -> Expr:
    """In `text`, `$0` is the first operand, and `$r` the result if it has a dtype. A bool arrives as 0 or 1.

    Unless it is `pure`, the compiler keeps it in order with other assembly and with memory accesses.
    """
    parameters, arguments = [], []
    outputs = [("r", f'"={_KINDS[result][1]}"(r)')] if result else []
    inputs: list[tuple[str, str]] = []
    for number, operand in enumerate(operands):
        if isinstance(operand, Registers):
            kind, constraint = _KINDS[str(operand.buffer.dtype)]
            parameters.append(f"{kind}* x{number}")
            arguments.append(T.access_ptr(operand.buffer[operand.first], "rw", operand.count))
            bindings = [f'"{operand.access}{constraint}"(x{number}[{i}])' for i in range(operand.count)]
            (outputs if operand.access else inputs).extend((str(number), each) for each in bindings)
            continue
        arguments.append(operand := tirx.const(operand) if isinstance(operand, int | float) else operand)
        is_map = operand.dtype == "handle"
        kind, constraint = ("const CUtensorMap&", "l") if is_map else _KINDS[str(operand.dtype)]
        parameters.append(f"{kind} x{number}")
        inputs.append((str(number), f'"{constraint}"({"&" * is_map}x{number})'))

    def placeholders(name: re.Match[str]) -> str:
        return ", ".join(f"%{at}" for at, (owner, _) in enumerate(outputs + inputs) if owner == name[1])

    lists = [", ".join(binding for _, binding in side) for side in (outputs, inputs)] + ['"memory"'] * (
        not pure
    )
    code = re.sub(r"\$(\d+|r)", placeholders, text)
    body = f'asm{"" if pure else " volatile"}("{code}" : {" : ".join(lists)});'
    kind = _KINDS[result][0] if result else "void"
    body = f"{kind} r; {body} return r;" if result else body
    name = f"ptx_{digest(parameters, body)[:12]}"
    definition = f"TL_DEVICE {kind} {name}({', '.join(parameters)}) {{ {body} }}"
    source = f"#ifndef {name}\n#define {name} {name}\n{definition}\n#endif\n"

    value = T.alloc_var(result) if result else None
    with T.attr(0, "pragma_import_c", tirx.StringImm(source)):
        call = T.call_extern(result or "handle", name, *arguments)
        if value is None:
            return T.evaluate(call)
        T.buffer_store(value, call, [0])
    return value[0]


def opaque(value: Expr) -> Expr:
    """An integer that is computed here: not before a loop around this point, nor again in a later one."""
    dtype = str(getattr(value, "dtype", "int32"))
    return asm(f"mov.b{64 if dtype.endswith('64') else 32} $r, $0;", value, result=dtype)


def pinned(value: Expr) -> Expr:
    """An `opaque` value that ptxas cannot see through either. All the lanes of a warp have the same one."""
    return settled(T.shfl_sync(value, 0))


def global_address(tensor: Buffer, *index: Expr) -> Expr:
    return T.reinterpret(T.address_of(tensor[index]), "uint64")


def shared_address(buffer: Buffer) -> Expr:
    """The byte address at which a buffer in shared memory starts."""
    return T.call_extern("int32", "smem_ptr_to_uint", buffer.access_ptr("rw"))


def load_shared(address: Expr, target: Registers) -> None:
    asm(f"ld.shared.v{target.count}.b32 {{$0}}, [$1];", target, address)


def store_shared(address: Expr, source: Registers) -> None:
    asm(f"st.shared.v{source.count}.b32 [$0], {{$1}};", address, source)


def tensor_map(tensor: Buffer, box: tuple[Expr, ...]) -> Expr:
    """An operand for TMA, which the host encodes. A row of the `box` is one swizzled line."""
    size = tensor.dtype.bytes
    axes = [
        *tensor.shape[::-1],
        *(T.cast(stride, "int64") * size for stride in tensor.strides[::-1]),
        *box[::-1],
        *[1] * len(box),
    ]
    no_interleave, l2_promotion_128, zero_fill = 0, 2, 0
    options = (no_interleave, _TENSOR_MAP_SWIZZLES[box[-1] * size], l2_promotion_128, zero_fill)
    return T.create_tma_descriptor(
        _TENSOR_MAP_TYPES[str(tensor.dtype)], len(box), tensor.data, *axes, *options
    )
