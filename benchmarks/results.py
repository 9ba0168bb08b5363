"""A run's figures, kept as JSON after each one, and their tables and plots."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.workload import OURS

Record = dict[str, Any]
_UNITS = {"flops": ("TFLOP/s", 1e12), "bytes": ("GB/s", 1e9)}


class Results:
    """A folder with `results.json`, `results.md`, and a plot for each part."""

    def __init__(self, folder: Path, machine: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._path = folder / "results.json"
        self.data: dict[str, Any] = {"machine": machine, "ceilings": {}, "passed": [], "timed": []}
        if self._path.exists():
            self.data = json.loads(self._path.read_text())
        if self.data["machine"] != machine:
            raise SystemExit(
                f"{self._path} is from another machine ({self.data['machine']}): pass another --out"
            )

    def has(self, key: Record) -> bool:
        return any(key.items() <= record.items() for record in self.data["timed"])

    def save(self) -> None:
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self.data, indent=1))
        partial.replace(self._path)

    def report(self, part: str) -> str:
        """Rewrites the table and the part's plot, and returns the part's table."""
        tables = {
            name: self._table(records) for name, records in _grouped(self.data["timed"], "part").items()
        }
        ceilings = [
            f"In {dtype}, a copy: {_rate(rates['bytes'], 'bytes')}; matmul: {_rate(rates['flops'], 'flops')}"
            for dtype, rates in self.data["ceilings"].items()
        ]
        sections = [f"## {name}\n\n{table}" for name, table in tables.items()]
        (self.folder / "results.md").write_text(
            "\n\n".join([self.data["machine"], *ceilings, *sections]) + "\n"
        )
        if part not in tables:
            return ""
        self._plot(part)
        return tables[part]

    def _table(self, records: list[Record]) -> str:
        lines = []
        for record in records:
            kind = _kind(record)
            ours = record["ms"][OURS]
            rate = record[kind] / ours * 1e3
            line = {
                "Work": record["name"],
                "Size": record["size"],
                "Type": record["dtype"],
                "Ours, ms": f"{ours:.4g}",
            }
            line |= {"Rate": _rate(rate, kind), "Of ceiling": f"{rate / self._ceiling(record):.0%}"}
            if "fastest" in record:
                line["Fastest peer"] = record["fastest"]
                line["Speed-up on it"] = f"{record['ms'][record['fastest']] / ours:.2f}"
            for peer, ms in record["ms"].items():
                if peer != OURS:
                    line[f"Speed-up on {peer}"] = f"{ms / ours:.2f}"
            for side, peak in record.get("peak_mib", {}).items():
                line[f"Peak MiB, {side}"] = f"{peak:.1f}"
            for side, remarks in record.get("remarks", {}).items():
                line |= {f"{title}, {side}": text for title, text in remarks.items()}
            lines.append(line)
        untimed = {
            f"{peer} was not timed: {why}" for record in records for peer, why in record["untimed"].items()
        }
        return "\n\n".join([tabulate(lines, "keys", "github", disable_numparse=True), *sorted(untimed)])

    def _plot(self, part: str) -> None:
        from matplotlib.figure import Figure

        records = _grouped(self.data["timed"], "part")[part]
        by_dtype = _grouped(records, "dtype")
        sides = list(dict.fromkeys(s for r in records for s in r["ms"]))
        height = 1.2 + 0.11 * (len(sides) + 1) * max(map(len, by_dtype.values()))
        figure = Figure((6.5 * len(by_dtype), height), layout="constrained")
        for axes, (dtype, own) in zip(
            figure.subplots(1, len(by_dtype), squeeze=False)[0], by_dtype.items(), strict=True
        ):
            step = 1 / (len(sides) + 1)
            for number, side in enumerate(sides):
                shares = [1e5 * r[_kind(r)] / r["ms"].get(side, float("inf")) / self._ceiling(r) for r in own]
                axes.barh([row + number * step for row in range(len(own))], shares, step, label=side)
            axes.set_yticks(range(len(own)), [f"{r['name']}, {r['size']}" for r in own], fontsize=7)
            axes.set(title=dtype, xlabel="% of the ceiling", ylim=(len(own), -1))
            axes.legend(fontsize=7)
        figure.suptitle(self.data["machine"], fontsize=8)
        figure.savefig(self.folder / f"{part}.png", dpi=90)

    def _ceiling(self, record: Record) -> float:
        return self.data["ceilings"][record["dtype"]][_kind(record)]


def _kind(record: Record) -> str:
    return "flops" if record["flops"] else "bytes"


def _rate(per_second: float, kind: str) -> str:
    unit, size = _UNITS[kind]
    return f"{per_second / size:.4g} {unit}"


def _grouped(records: list[Record], field: str) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[field]].append(record)
    return groups
