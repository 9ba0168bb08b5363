"""Puts a test's cases in their tiers, by the values of their parameters.

    @exhaustive_except(backend="cpu")                       every other case is exhaustive
    @exhaustive_except(backend=["cpu", "sm_80"], dim=64)    a list gives alternatives
    @exhaustive_except(dict(backend="cpu"), dict(dim=64))   a case may match either
    @quick_for(backend="cpu")                               takes the same, and marks those cases quick

A name or a value that no case has is an error, so a marker cannot outlive the cases that it meant.
"""

from itertools import product


def mark_cases(cases):
    """`cases` are all of one test function's."""
    for marker in cases[0].iter_markers("exhaustive_except"):
        for case in set(cases) - _chosen(marker, cases):
            case.add_marker("exhaustive")
    for marker in cases[0].iter_markers("quick_for"):
        for case in _chosen(marker, cases):
            case.add_marker("quick")
    for case in cases:
        if case.get_closest_marker("quick") and case.get_closest_marker("exhaustive"):
            raise ValueError(f"{case.name} is both quick and exhaustive")


def _chosen(marker, cases):
    if bool(marker.args) == bool(marker.kwargs):
        raise TypeError(f"{marker.name} takes either keywords or dicts")
    chosen = set()
    for choice in marker.args or [marker.kwargs]:
        for values in _combinations(choice):
            matching = {case for case in cases if values.items() <= case.callspec.params.items()}
            if not matching:
                raise ValueError(f"{marker.name} of {cases[0].originalname} names no case: {values}")
            chosen |= matching
    return chosen


def _combinations(choice):
    alternatives = [value if isinstance(value, list) else [value] for value in choice.values()]
    return [dict(zip(choice, values, strict=True)) for values in product(*alternatives)]
