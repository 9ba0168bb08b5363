"""Counts the instructions that a warp issues in one iteration of an attention kernel's main loop.

The code that a branch can skip is an *arm*, and is classified by its instructions. An iteration runs every
arm that is not known to be rare: a warp issues even what only one lane runs, such as a bulk copy.
"""

import re
from collections import Counter
from dataclasses import dataclass

import networkx

from benchmarks.listing import Instruction, Listing, Loop

_END = -1  # where the branches back to a loop's start lead
_MINUS_INFINITY = re.compile(r"-INF|0xff800000|-0x800000\b")
_OUTWEIGHS = 10**5  # a path weight above any count of instructions


@dataclass(frozen=True)
class Iterations:
    """The opcodes of each kind of iteration. None polls an mbarrier twice, or takes the huge-score path."""

    unmasked: Counter[str]
    masked: Counter[str]
    rescaling: Counter[str]  # unmasked, when a row's maximum has grown


def count_iterations(listing: Listing) -> Iterations:
    """Counts each kind of iteration. Masked tiles may have a branch in the loop, or a loop of their own."""
    loops = [_LoopBody(listing.instructions, loop) for loop in listing.main_loops()]
    masking_paths = {loop: loop.path("mask") for loop in loops}
    masked = [path for loop, path in masking_paths.items() if loop.masks(path)]
    if not masked:
        raise ValueError("the kernel has no loop with products, exponentials and a mask")
    plain = min(loops, key=lambda loop: len(loop.path(None)))
    return Iterations(*map(_mix, (plain.path(None), min(masked, key=len), plain.path("rescale"))))


def iteration(listing: Listing, kind: str | None = None) -> list[Instruction]:
    """The shortest iteration of any main loop, with the arms of this `kind`, such as "rescale"."""
    return min((_LoopBody(listing.instructions, loop).path(kind) for loop in listing.main_loops()), key=len)


def fast_path(listing: Listing, loop: Loop) -> set[int]:
    """The indices of a loop's instructions, without the rare path for huge scores, which may be slow."""
    return set(loop.flow) - _LoopBody(listing.instructions, loop).within("huge scores")


class _LoopBody:
    def __init__(self, instructions: list[Instruction], loop: Loop) -> None:
        self._instructions = instructions
        self._first = loop.first
        self._flow = _without_cycles(loop)
        shortest = networkx.shortest_path(self._flow, loop.first, _END)[:-1]
        self._scores = sum(instructions[at].opcode.startswith("MUFU.EX2") for at in shortest)  # of a thread
        self._kinds = {start: self._kind(start, code) for start, code in self._arms().items()}

    def path(self, wanted: str | None) -> list[Instruction]:
        """The shortest iteration that runs the unclassified arms and those of this kind, and no others."""

        def weight(_: int, to: int, __: object) -> int:
            if to not in self._kinds:
                return 1
            kind = self._kinds[to]
            if kind is None:
                return -_OUTWEIGHS
            return -(_OUTWEIGHS**2) if kind == wanted else _OUTWEIGHS**3

        path = networkx.bellman_ford_path(self._flow, self._first, _END, weight)
        return [self._instructions[at] for at in path[:-1]]

    def within(self, kind: str) -> set[int]:
        """The instructions that can only be reached through the arms of this kind."""
        rest = self._flow.subgraph(at for at in self._flow if self._kinds.get(at) != kind)
        return set(self._flow) - {self._first, *networkx.descendants(rest, self._first)}

    def masks(self, code: list[Instruction]) -> bool:
        return self._covers_scores(sum(bool(_MINUS_INFINITY.search(each.operands)) for each in code))

    def _covers_scores(self, count: int) -> bool:
        return count >= self._scores / 2  # with softcap, a score has two exponentials

    def _kind(self, start: int, code: list[Instruction]) -> str | None:
        mix = _mix(code)
        branch = max(self._flow.pred[start])
        if mix["HGMMA"] or mix["HMMA"]:
            return None
        if any("TRYWAIT" in each.opcode for each in code):
            return "wait"
        if self._instructions[branch].opcode == "BRA.DIV" and start != branch + 1:
            return "divergence"
        if self.masks(code):
            return "mask"
        if mix["SHFL"] or mix["FMUL"] > len(code) / 2:
            return "rescale"
        shifts = self._covers_scores(mix["FADD"] + mix["FFMA"])
        return "huge scores" if shifts and self._follows_a_vote(branch) else None

    def _follows_a_vote(self, at: int) -> bool:
        """Whether a VOTE comes before this instruction, with no branch between them."""
        while at - 1 in self._flow.pred[at] and not self._instructions[at - 1].opcode.startswith("BRA"):
            at -= 1
            if self._instructions[at].opcode.startswith("VOTE"):
                return True
        return False

    def _arms(self) -> dict[int, list[Instruction]]:
        """Each arm's code, without the arms nested in it, by the index of its first instruction."""
        flow = self._flow
        dominators = networkx.immediate_dominators(self._flow, self._first)
        joins = networkx.immediate_dominators(flow.reverse(), _END)
        arm_of: dict[int, int | None] = {self._first: None}
        arms: dict[int, list[Instruction]] = {}
        for at in networkx.topological_sort(flow):
            if at not in (self._first, _END):
                starts = joins[dominators[at]] != at  # `a || b` enters one arm by two branches
                arm = arm_of[at] = at if starts else arm_of[dominators[at]]
                if arm is not None:
                    arms.setdefault(arm, []).append(self._instructions[at])
        return arms


def _without_cycles(loop: Loop) -> networkx.DiGraph:
    """One iteration's control flow, as an acyclic graph. Inner loops, which poll mbarriers, run once."""
    flow = networkx.DiGraph()
    active: set[int] = set()
    for before, at, visit in networkx.dfs_labeled_edges(loop.flow, loop.first):
        if visit == "reverse":
            active.remove(at)
        elif at == loop.first and visit == "nontree":
            flow.add_edge(before, _END)
        elif at not in active and at != before:
            flow.add_edge(before, at)
        if visit == "forward":
            active.add(at)
    return flow.subgraph({_END, *networkx.ancestors(flow, _END)}).copy()


def _mix(code: list[Instruction]) -> Counter[str]:
    return Counter(each.opcode.partition(".")[0] for each in code)
