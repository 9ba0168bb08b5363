"""A persistent block: its warps, its scheduler and its shared memory."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from attention.kernels.sm90.loads import Loader
from attention.kernels.specs import HopperSpec
from fused_softmax.blocks.sm90.pipelines import TilePipeline
from fused_softmax.blocks.sm90.roles import Roles
from fused_softmax.blocks.sm90.scheduler import TileScheduler
from fused_softmax.blocks.sm90.shared import SharedMemory
from fused_softmax.runtime.tracing import when

_LOADERS = 3  # producer warps. The fourth runs the scheduler
Role = Callable[[], None]


class Block:
    def __init__(self, spec: HopperSpec, args: Any, spare_registers: bool = False) -> None:
        self.spec, self.args = spec, args
        self.roles, self.memory = Roles(spec.threads, spare_registers), SharedMemory(spec.shared_bytes)
        self.scheduler = TileScheduler(self.memory, self.roles.warps + _LOADERS)
        self.pipelines = {
            name: TilePipeline(self.memory, stages, self.roles.warps, shape, spec.variant.dtype)
            for name, (stages, shape) in spec.tiles.items()
            if hasattr(args, name)
        }

    def loader(self, name: str, is_ragged: bool) -> Loader:
        return Loader(self.args, name, self.pipelines[name], is_ragged)

    @T.inline
    def run(self, consume: Role, producers: list[Role]) -> None:
        self.memory.initialise()
        if self.roles.is_consumer:
            self.roles.take_registers()
            consume()
        else:
            self.roles.give_registers()
            for number, produce in list(enumerate(producers)):
                with when(self.roles.is_producer(number)):
                    produce()
