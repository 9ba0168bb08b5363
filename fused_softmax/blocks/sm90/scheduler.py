"""A persistent tile scheduler: a block keeps its SM, and claims another task whenever it needs one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import tilelang.language as T

from fused_softmax.blocks.lanes import lane
from fused_softmax.blocks.sm90.pipelines import Pipeline
from fused_softmax.blocks.sm90.roles import uniform
from fused_softmax.blocks.sm90.shared import SharedMemory
from fused_softmax.runtime.language.inline_ptx import Registers, asm, load_shared, store_shared
from fused_softmax.runtime.language.tracing import Expr, assign, variable, when

Task = tuple[Expr, ...]  # up to three integers
Tasks = AbstractContextManager[Task]  # one task, or a loop over several
_WORDS = 4  # whether there is a task, and the task


class TileScheduler:
    """One warp calls `run`, and each of `readers` other warps goes through `each_task`."""

    def __init__(self, memory: SharedMemory, readers: int) -> None:
        self._pipeline = Pipeline(memory, 1, readers)
        self._slot = memory.allocate(4 * _WORDS)

    def run(self, count: Expr, tasks_of: Callable[[Expr], Tasks], counter: Expr) -> None:
        """Assigns the numbers below `count` to the blocks, in order. A block runs `tasks_of(number)`.

        `counter` is the global address of a zero. It is not read while there is a block for every number.
        """
        blocks = asm("mov.u32 $r, %%nctaid.x;", result="int32", pure=True)
        number = variable(T.get_block_binding())
        step = variable(0)
        with T.While(number < count):
            with tasks_of(number) as task:
                self._publish(step, (1, *task))
                assign(step, step + 1)
                self._pipeline.acquire(step)
                T.evaluate(T.sync_warp())  # or lane 0 could start a phase that another lane then misses
            assign(number, count)
            with when((lane() == 0) & (count > blocks)):
                assign(number, blocks + asm("atom.global.add.s32 $r, [$0], 1;", counter, result="int32"))
            assign(number, uniform(number))
        self._publish(step, (0,))

    @contextmanager
    def each_task(self, holds_task: bool = False) -> Iterator[Task]:
        """A loop over the block's tasks. The next is claimed when a reader with `holds_task` ends this one.

        Claiming it sooner would take work from idle blocks.
        """
        step = variable(0)
        words = T.alloc_local((_WORDS,), "int32")
        self._receive(step, words)
        with T.While(words[0] != 0):
            if not holds_task:
                self._pipeline.release(step)
            yield tuple(words[index] for index in range(1, _WORDS))
            if holds_task:
                self._pipeline.release(step)
            assign(step, step + 1)
            self._receive(step, words)

    def _publish(self, step: Expr, values: tuple[Expr, ...]) -> None:
        words = T.alloc_local((_WORDS,), "int32")
        for index, value in enumerate((*values, 0, 0, 0)[:_WORDS]):
            T.buffer_store(words, value, [index])
        with when(lane() == 0):
            store_shared(self._slot, Registers(words, _WORDS))
        self._pipeline.commit(step)

    def _receive(self, step: Expr, words: Expr) -> None:
        self._pipeline.wait(step)
        load_shared(self._slot, Registers(words, _WORDS, access="="))
        T.evaluate(T.sync_warp())
        for index in range(_WORDS):
            T.buffer_store(words, uniform(words[index]), [index])
