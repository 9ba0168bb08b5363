"""A persistent tile scheduler: a block keeps its SM, and claims another task whenever it needs one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import tilelang.language as T
from tvm import tirx

from fused_softmax.blocks.lanes import lane
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.blocks.sm90.pipelines import Pipeline
from fused_softmax.blocks.sm90.roles import Role, WarpRoles, uniform
from fused_softmax.runtime.language.inline_ptx import (
    Registers,
    asm,
    global_address,
    load_shared,
    store_shared,
)
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, settled, variable, when

Task = tuple[Expr, ...]  # up to three integers
Tasks = AbstractContextManager[Task]  # one task, or a loop over several
_WORDS = 4  # whether there is a task, and the task


class TileScheduler:
    """Hands a persistent kernel's tasks to its blocks, each of which claims another whenever it needs one.

    Launch a one-dimensional grid of one block per SM. One producer warp calls `run`. The consumers and the
    other producers each loop over `each_task`, and all get the same tasks in the same order. A pipeline's
    steps go on counting from one task to the next. Make the scheduler before `roles.run`.

    Args:
        roles: The kernel's `WarpRoles`.
        producers: How many producer warps loop over `each_task`. That of `run` is not among them.

    Raises:
        ValueError: The grid has several dimensions. Or, from `roles.run`: no job calls `run`, or the warps
            that call `each_task` are not the consumers and that many producers.

    Members:
        run, each_task

    Example:
        with T.Kernel(blocks, threads=3 * 128):
            roles = WarpRoles(consumers=2)
            scheduler = TileScheduler(roles, producers=3)
            ...
            roles.run(
                lambda: consume(roles, scheduler, pipelines, out),
                ...
                lambda: scheduler.run((T.ceildiv(queries, TILE), heads, batch), counter),
            )
    """

    def __init__(self, roles: WarpRoles, producers: int) -> None:
        if len(T.get_block_bindings()) > 1:
            raise ValueError("a persistent kernel's grid has one dimension: give the tasks' to scheduler.run")
        self._roles = roles
        self._producers = producers
        self._pipeline = Pipeline(roles.memory, 1, roles.consumer_warps + producers)
        self._slot = roles.memory.allocate(4 * _WORDS)
        self._runs = False
        self._readers: set[int] = set()  # warps
        self._busy: set[int] = set()  # those, and the warp that runs the scheduler
        roles.final_checks.append(self._check_jobs)

    def run(self, grid: tuple[Expr, ...], counter: Buffer) -> None:
        """In a producer, hands out one task for each point of a grid, in the order of a launch's blocks.

        Args:
            grid: One to three sizes, as `T.Kernel` would take them. The first counts fastest.
            counter: An int32 tensor of one dimension. Its first element must be 0 at every launch: the blocks
                count the tasks that they claim there.

        Raises:
            ValueError: `grid` or `counter` is not such, or the caller is not a producer warp of its own.
        """
        if not isinstance(grid, Sequence) or not 1 <= len(grid) < _WORDS:
            raise ValueError(f"grid must be a tuple of 1 to {_WORDS - 1} sizes, not {grid}")
        is_tensor = isinstance(counter, tirx.Buffer) and counter.scope() == "global"
        if not is_tensor or counter.dtype != "int32" or len(counter.shape) != 1:
            raise ValueError('counter must be a parameter of the kernel, such as T.Tensor((1,), "int32")')
        sizes = [T.cast(size, "int32") for size in grid]

        def point(number: Expr) -> Tasks:
            indices = []
            for size in sizes[:-1]:
                indices.append(remainder(number, size))
                number = settled(quotient(number, size))
            return nullcontext((*indices, number))

        self.hand_out(settled(math.prod(sizes)), point, global_address(counter, 0))

    def hand_out(self, count: Expr, tasks_of: Callable[[Expr], Tasks], counter: Expr) -> None:
        """Assigns the numbers below `count` to the blocks, in order. A block runs `tasks_of(number)`.

        `counter` is the global address of a zero. It is not read while there is a block for every number.
        """
        self._roles.require(Role.PRODUCER, "a scheduler's run")
        if self._runs or len(self._roles.job_warps) > 1:
            raise ValueError("several warps would call scheduler.run: call it once, in one producer")
        self._runs = True
        self._occupy()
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
        """Returns a loop over the block's tasks. Enter it by `with`, once in each job.

        It gives three indices into the grid of `run`, which are 0 for the dimensions that the grid lacks.

        Args:
            holds_task: Keeps the block from claiming the next task until this job has ended the current one.
                Set it in the producer with the most loads: claiming sooner would take work from idle blocks.

        Raises:
            ValueError: The caller is no job of `roles.run`, or has used the scheduler before.

        Example:
            with scheduler.each_task(holds_task=True) as (block, h, b):
        """
        if not self._roles.job_warps:
            raise ValueError("each_task is a job's loop: move it into a function that roles.run is given")
        self._occupy()
        self._readers.update(self._roles.job_warps)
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

    def _occupy(self) -> None:
        if not self._busy.isdisjoint(self._roles.job_warps):
            raise ValueError("a job can call only one of run and each_task, once: the tasks pass only once")
        self._busy.update(self._roles.job_warps)

    def _check_jobs(self) -> None:
        """Too few readers would hang the kernel, and too many could miss a task."""
        if not self._runs:
            raise ValueError("nobody hands out the tasks: give roles.run a producer that calls scheduler.run")
        consumers = set(range(self._roles.consumer_warps))
        if not consumers <= self._readers:
            raise ValueError("the scheduler would wait for the consumers: make them loop over each_task")
        count = len(self._readers - consumers)
        if count != self._producers:
            raise ValueError(
                f"producers={self._producers}, but {count} producer warps call each_task: make those equal"
            )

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
