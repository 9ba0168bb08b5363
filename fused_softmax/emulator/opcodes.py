"""Every PTX opcode that the emulator knows, with the modifiers that it honours or may ignore.

An opcode must match one rule in full, so an unknown modifier is an error rather than a guess.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from fused_softmax.emulator.errors import EmulationError

# The numbers in these tables are the enums of native/machine.h and native/integers.h.
_KINDS = {"b": 0, "u": 0, "s": 1, "f": 2, "bf": 3}
_SPACES = {None: 0, "global": 1, "shared": 2, "local": 3, "param": 4}
_ROUNDINGS = {None: 0, "rn": 0, "rz": 1, "rm": 2, "rp": 3}
_FLAGS = {"ftz": 1, "sat": 2, "integral": 4, "trans": 8, "nan": 16, "release": 32}
# A comparison has a bit for each outcome that makes it true: less, equal, greater and unordered.
_OUTCOMES = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6, "lo": 1, "ls": 3, "hi": 4, "hs": 6}
_OUTCOMES |= {f"{name}u": outcomes | 8 for name, outcomes in _OUTCOMES.items()} | {"num": 7, "nan": 8}

_INT = "[bus](?:8|16|32|64)"
_FLOAT = "f32|f64|b?f16(?:x2)?"
_PIECES = {
    "INT": f"(?P<type>{_INT})",
    "FLOAT": f"(?P<type>{_FLOAT})",
    "ANY": f"(?P<type>{_INT}|{_FLOAT}|pred)",
    "FROM_INT": f"(?P<source>{_INT})",
    "FROM_FLOAT": "(?P<source>f32|f64|b?f16)",
    "ROUND": "(?:.(?P<round>r[nzmp]))?",
    "FTZ": "(?P<ftz>.ftz)?",
    "SAT": "(?P<sat>.sat)?",
    "RELATION": "(?P<compare>(?:eq|ne|[lg][te])u?|l[os]|h[is]|num|nan)",
    "BOOLEAN": "(?P<boolean>and|or|xor)",
    "SPACE": "(?:.(?P<space>global|shared|local|param)(?:::cta|::cluster)?)?",
    "SHARED": "shared(?:::cta)?",
    "MATRICES": "(?:.m8n8)?.x(?P<count>[124])(?P<trans>.trans)?(?:.m8n8)?",
    "VECTOR": "(?:.v(?P<count>[24]))?",
    # Threads run one at a time here, so ordering and caching hints change nothing.
    "ORDER": "(?:.(?:volatile|weak|relaxed|acquire|release|acq_rel|sc|cta|cluster|gpu|sys))*",
    "CACHE": "(?:.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::(?:evict_[a-z]+|no_allocate|cache_hint|[0-9]+B)))*",
    "HINT": "(?:.L2::cache_hint)?",
    "TENSOR": "tensor.(?P<count>[1-5])d",
    "TILE": "(?:.tile)?",
    "COMPLETE": "mbarrier::complete_tx::bytes",
}

# Opcode pattern -> handler in native/. A dot is a literal dot.
_RULES = {
    "(?P<op>add|sub|neg|abs|min|max|div|rem).INT": "{op}_int",
    "(?P<op>mul|mad).(?P<part>lo|hi|wide).INT": "{op}_{part}",
    "(?P<op>and|or|xor|not|shl|shr|popc|clz).(?P<type>[bus](?:16|32|64)|pred)": "{op}_bits",
    "dp2a.(?P<part>lo|hi).u32.u32": "dot_halves_{part}",
    "lop3.b32": "look_up_bits",
    "bmsk.(?P<mode>wrap|clamp).b32": "mask_{mode}",
    "bfind.(?P<type>[us](?:32|64))": "find_bit",
    "bfind.shiftamt.(?P<type>[us](?:32|64))": "find_shift",
    "bfe.INT": "extract_field",
    "bfi.INT": "insert_field",
    "shf.(?P<side>[lr]).(?P<mode>wrap|clamp).b32": "funnel_{side}_{mode}",
    "prmt.b32": "permute_bytes",
    "selp.(?P<type>[busf](?:16|32|64))": "select",
    "mov.ANY": "move",
    "(?P<op>add|sub|mul|fma)ROUNDFTZSAT.(?P<type>f32|b?f16(?:x2)?)": "{op}_float",
    "(?P<op>add|sub|mul|fma)(?:.rn)?.(?P<type>f64)": "{op}_float",
    "(?P<op>div|rcp|sqrt|rsqrt|ex2|lg2|sin|cos).(?:rn|approx|full)FTZ.FLOAT": "{op}_float",
    "tanh.approx.(?P<type>f32|b?f16(?:x2)?)": "tanh_float",
    "(?P<op>neg|abs|min|max|copysign)FTZ(?P<nan>.NaN)?.FLOAT": "{op}_float",
    "setp.RELATION.INT": "compare_int",
    "setp.RELATION.BOOLEAN.INT": "compare_int_{boolean}",
    "setp.RELATIONFTZ.(?P<type>f32|f64|b?f16)": "compare_float",
    "setp.RELATION.BOOLEANFTZ.(?P<type>f32|f64|b?f16)": "compare_float_{boolean}",
    "cvt.INT.FROM_INT": "convert_int",
    "cvtROUND(?P<integral>i)?FTZSAT.FLOAT.FROM_FLOAT": "convert_float",
    "cvt.rna.tf32.f32": "round_to_tf32",
    "cvt.rn.f16x2.e4m3x2": "widen_e4m3",
    "cvtROUNDFTZ.FLOAT.FROM_INT": "int_to_float",
    "cvtROUNDiFTZ(?:.sat)?.INT.FROM_FLOAT": "float_to_int",
    "cvtaSPACE.u64": "to_generic",
    "cvta.toSPACE.u64": "from_generic",
    "ldORDERSPACECACHEVECTOR.ANY": "load",
    "stORDERSPACECACHEVECTOR.ANY": "store",
    "(?:atom|red)ORDERSPACEORDER.(?P<op>add)(?:.noftz)?ORDERVECTOR.ANY": "atomic_{op}",
    "(?:atom|red)ORDERSPACEORDER.(?P<op>min|max|and|or|xor|exch|inc|dec)ORDER.INT": "atomic_{op}",
    "bra(?:.uni)?": "branch",
    "ret|exit": "exit",
    "trap": "trap",
    "(?:bar|barrier)(?:.cta)?.(?P<op>sync|arrive)(?:.aligned)?": "barrier_{op}",
    "barrier.cluster.arrive(?:.release)?(?:.aligned)?": "cluster_arrive",
    "barrier.cluster.arrive.relaxed(?:.aligned)?": "cluster_arrive_relaxed",
    "barrier.cluster.wait(?:.acquire)?(?:.aligned)?": "cluster_wait",
    "mapa(?:.shared::cluster)?.u(?:32|64)": "map_to_peer",
    "st.async(?:.weak)?.shared::cluster.COMPLETE.(?P<type>[busf](?:32|64))": "store_async",
    "griddepcontrol.wait": "await_previous_kernel",
    "griddepcontrol.launch_dependents": "nothing",
    "bar.warp.sync": "sync_warp",
    "shfl.sync.(?P<mode>up|down|bfly|idx).b32": "shuffle_{mode}",
    "vote.sync.(?P<mode>ballot|any|all|uni).(?:b32|pred)": "vote_{mode}",
    "redux.sync.(?P<op>add|min|max|and|or|xor).(?P<type>[bus]32)": "reduce_{op}",
    "elect.sync": "elect",
    "setmaxnreg.(?P<op>inc|dec).sync.aligned.u32": "registers_{op}",
    "mbarrier.init.SHARED.b64": "mbarrier_init",
    "mbarrier.inval.SHARED.b64": "mbarrier_invalidate",
    "mbarrier.arriveORDER.SHARED.b64": "mbarrier_arrive",
    "mbarrier.arrive.expect_txORDER.SHARED.b64": "mbarrier_arrive_expect",
    "mbarrier.expect_txORDER.SHARED.b64": "mbarrier_expect",
    "mbarrier.try_wait.parityORDER.SHARED.b64": "mbarrier_wait",
    "fence.proxy.async(?:.shared::(?:cta|cluster))?": "proxy_fence",
    "fence.proxy.async.global": "nothing",
    "fenceORDER|membar.(?:cta|gl|sys)": "nothing",
    "fence.mbarrier_init.release.cluster": "mbarrier_init_fence",
    "prefetch.tensormap|nanosleep.u32": "nothing",
    "prefetch(?:.global)?.L(?:1|2|2::evict_last|2::evict_normal)": "nothing",
    "cp.async.bulk.prefetch(?:.tensor.[1-5]d)?.L2.globalTILEHINT": "nothing",
    "createpolicy.(?:fractional|range(?:.global)?)(?:.L2::evict_[a-z]+){1,2}.b64": "create_policy",
    "cp.async.c[ag].SHARED.globalCACHE": "copy_async",
    "cp.async.(?P<op>commit_group|wait_group|wait_all)": "copy_{op}",
    "cp.async.mbarrier.arrive.noinc.SHARED.b64": "copy_then_arrive",
    "cp.async.mbarrier.arrive.SHARED.b64": "copy_holds_phase",
    "cp.async.bulk.(?P<op>commit_group|wait_group)": "bulk_{op}",
    "cp.async.bulk.wait_group.read": "bulk_wait_for_reads",
    "cp.async.bulk.shared::(?:cta|cluster).global.COMPLETEHINT": "linear_load",
    "cp.async.bulk.global.shared::cta.bulk_groupHINT": "linear_store",
    "cp.reduce.async.bulk.global.shared::cta.bulk_groupHINT.add.f32HINT": "linear_add",
    "cp.async.bulk.TENSOR.shared::(?:cta|cluster).globalTILE.COMPLETEHINT": "tensor_load",
    "cp.async.bulk.TENSOR.global.shared::ctaTILE.bulk_groupHINT": "tensor_store",
    "cp.reduce.async.bulk.TENSOR.global.shared::cta.addTILE.bulk_groupHINT": "tensor_add",
    "(?P<op>(?:ld|st)matrix).sync.alignedMATRICES.shared.b16": "{op}",
    "mma.sync.aligned.m16n8k16.row.col.f32.(?P<type>b?f16).(?P=type).f32": "mma",
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32": "mma_tf32",
    "wgmma.mma_async.sync.aligned.m64n(?P<count>[0-9]+)k16.f32.(?P<type>b?f16).(?P=type)": "wgmma",
    "wgmma.(?P<op>fence|commit_group|wait_group).sync.aligned": "wgmma_{op}",
}


class OperandType(NamedTuple):
    """`Type` in native/machine.h."""

    kind: int
    bits: int  # of one element
    packed: int  # the elements in a register


@dataclass(frozen=True)
class Opcode:
    """An opcode with its modifiers, as the interpreter takes them."""

    name: str  # as the PTX spells it
    handler: str
    type: OperandType
    source: OperandType  # what a conversion starts from
    space: int
    count: int  # of a vector's elements, matrices, dimensions or columns; for a comparison, its outcomes
    rounding: int
    flags: int


@functools.cache
def decode(opcode: str) -> Opcode:
    for pattern, handler in _compiled_rules():
        match = pattern.fullmatch(opcode)
        if match is not None:
            return _opcode(match, handler)
    raise EmulationError(f"unsupported: the emulator does not know the opcode or a modifier of {opcode!r}")


def _opcode(match: re.Match[str], handler: str) -> Opcode:
    found = match.groupdict()
    flags = sum(bit for flag, bit in _FLAGS.items() if found.get(flag))
    if ".release" in match.string or ".acq_rel" in match.string:
        flags |= _FLAGS["release"]
    comparison = found.get("compare")
    return Opcode(
        name=match.string,
        handler=handler.format(**found),
        type=_type(found.get("type") or "b32"),
        source=_type(found.get("source") or "b32"),
        space=_SPACES[found.get("space")],
        count=int(found.get("count") or 1) if comparison is None else _OUTCOMES[comparison],
        rounding=_ROUNDINGS[found.get("round")],
        flags=flags,
    )


@functools.cache
def _compiled_rules() -> list[tuple[re.Pattern[str], str]]:
    piece = re.compile("|".join(_PIECES))
    return [
        (re.compile(piece.sub(lambda name: _PIECES[name[0]], rule).replace(".", r"\.")), handler)
        for rule, handler in _RULES.items()
    ]


def _type(name: str) -> OperandType:
    """Parses a type such as "u32" or "bf16x2"."""
    kind, bits, packed = re.split("([0-9]+)", "b1" if name == "pred" else name, maxsplit=1)
    return OperandType(_KINDS[kind], int(bits), 2 if packed else 1)
