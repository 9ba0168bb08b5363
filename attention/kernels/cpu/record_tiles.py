"""Adds a tile of dS, or of P, to the backward's record. Score by score, that would keep the loop scalar."""

from dataclasses import replace

import tilelang.language as T

from attention.effects import Effect
from attention.kernels.common.gradients import record_index
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.scoring import ScoreIndex
from attention.kernels.cpu.specs import CpuSpec
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.rows import Rows
from fused_softmax.blocks.cpu.tiles import call, start_of
from fused_softmax.blocks.scalars import minimum
from fused_softmax.runtime.language.tracing import Expr, assign, each_lane, settled


class RecordTile:
    """`scoring` records into a tile like S^T, which `add` then transposes. Without a record, neither acts."""

    def __init__(self, spec: CpuSpec, tile: QueryTile, keys: Span) -> None:
        self._spec = spec
        self._tile = tile
        self._keys = keys
        self.scoring = tile.scoring
        if spec.variant.writes_per_score:
            self._lines = Columns(spec.queries, spec.keys)
            self.scoring = replace(tile.scoring, write_record=self._write)

    def add(self) -> None:
        spec, tile, keys = self._spec, self._tile, self._keys
        if not spec.variant.writes_per_score:
            return
        (name,) = (tensor.name for tensor in spec.variant.tensors if tensor.effect is Effect.RECORD)
        record = getattr(self.scoring.args, name)
        count = settled(keys.stop - keys.start)
        rows = Rows(spec.queries, spec.keys)
        offsets = T.alloc_local((spec.queries,), "int64")
        with T.serial(tile.count) as row:
            assign(offsets[row], T.cast(row * spec.keys, "int64"))
        targets = start_of(rows.buffer), start_of(offsets), tile.count, count
        call("unpack_columns", self._lines.address, spec.queries, *targets)

        with T.serial(tile.count) as row:
            first_score = tile.score_index(row, keys.start)
            *line, column = map(settled, record_index(self.scoring, first_score, record))
            # Where the keys share an element of the mask, they wrap around a line of sums.
            before_end = settled(minimum(count, record.shape[3] - column))
            wrapped = minimum(count - before_end, record.shape[3])
            for start, first, length in ((column, 0, before_end), (0, before_end, wrapped)):
                with each_lane(settled(length)) as lane:
                    entry = record[(*line, start + lane)]
                    assign(entry, entry + rows.buffer[row, first + lane])

    def _write(self, at: ScoreIndex, value: Expr) -> None:
        assign(self._lines.buffer[at.key - self._keys.start, at.query - self._tile.positions.start], value)
