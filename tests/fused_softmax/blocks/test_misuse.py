"""A misused block is refused with the reason: when the kernel is built, or at the latest by `launch`."""

from functools import partial
from types import SimpleNamespace

import pytest
import tilelang.language as T
import torch

from fused_softmax import emulate, launch
from fused_softmax.blocks import (
    ConditionalSoftmax,
    Fragment,
    FragmentLayout,
    MmaFragment,
    OnlineSoftmax,
    Predicate,
    SharedTile,
    Span,
    Tile,
    gemm,
    kernel,
    wait_loads,
    when,
)
from fused_softmax.blocks.sm90 import (
    Accumulator,
    HalfFragment,
    PingPong,
    SwizzledTile,
    TilePipeline,
    TileScheduler,
    WarpRoles,
    start_gemm,
    wait_gemm,
)
from tests.support import quick

pytestmark = quick

F16 = "float16"
ROWS, COLS, STRIDE = T.dynamic("rows, cols, stride")


def build(body, threads=128):
    def call(x, odd):
        body(SimpleNamespace(x=x, odd=odd))

    @kernel
    def misused(x: T.StridedTensor((ROWS, COLS), (STRIDE, 1), F16), odd: T.Tensor((64, 60), F16)):
        with T.Kernel(1, threads=threads):
            call(x, odd)

    return misused


def shared(rows=64, cols=64, dtype=F16):
    return SharedTile(rows, cols, dtype)


def mma(rows=64, cols=64, dtype="float32"):
    return MmaFragment(rows, cols, dtype)


def by_rows():
    return Fragment(FragmentLayout.split_rows(64, 64, 128))


def integers():
    return Fragment(FragmentLayout.split_rows(64, 64, 128), "int32")


def on_one_warp(call):
    with when(T.get_thread_binding() < 32):
        call()


def on_three_lanes(call):
    with when(T.get_thread_binding() < 3):
        call()


PORTABLE = {
    "a of 64x32 times b of 64x64": lambda _: gemm(mma(), shared(64, 32), shared()),
    "no result of 64x64": lambda _: gemm(mma(), shared(), shared(32, 64), transpose_b=True),
    "meet along 8 elements": lambda _: gemm(mma(), shared(8), shared(8), transpose_a=True),
    "a is float16 and b is bfloat16": lambda _: gemm(mma(), shared(), shared(dtype="bfloat16")),
    "a is float32": lambda _: gemm(mma(), mma(), shared()),
    "result must be a float32 MmaFragment": lambda _: gemm(by_rows(), shared(), shared()),
    "a must be a SharedTile": lambda t: gemm(mma(), Tile(t.x), shared()),
    "b must be a SharedTile": lambda _: gemm(mma(), shared(), mma(dtype=F16)),
    "transpose_a needs a in shared": lambda _: gemm(mma(), mma(dtype=F16), shared(), transpose_a=True),
    "other rows of a than of result": lambda _: gemm(MmaFragment(64, 64, strips=2), mma(dtype=F16), shared()),
    "with several stages, make it a multiple of 8": lambda _: SharedTile(20, 64, F16, stages=2),
    "rows=48, cols=64 do not divide among 128 threads": lambda _: mma(48),
    "tensor cores need whole warps": lambda _: mma(32, dtype=F16),
    r"other must be float32, 64x64 .*run=2\), but is .*run=16": lambda _: mma().add(by_rows()),
    "but is float32, 64x32": lambda _: mma().multiply(mma(64, 32)),
    "but is float16": lambda _: mma().combine(mma(dtype=F16), T.max),
    "for row values use combine_rows": lambda _: mma().add(mma().row_max()),
    "factors are row values of 64x64 .* other rows": lambda _: mma().scale_rows(by_rows().row_sum()),
    "shift are row values of": lambda _: OnlineSoftmax(by_rows()).update(mma()),
    "^values are row values of": lambda t: mma().store_row_values(mma(128).row_max(), t.x, (0, 0)),
    "amounts must be row values": lambda _: mma().shift_rows(mma()),
    "fewer values than a thread has rows": lambda _: mma().scale_rows(T.alloc_local((1,), "float32")),
    "no row reduction of 32x64 .* 2 strips": lambda _: mma(32).row_max(),
    "no row reduction of 16x64": lambda _: OnlineSoftmax(mma(16)).finish(),
    "store and load a tile": lambda _: mma(32).copy_to(Fragment(FragmentLayout.tensor_core(32, 32, 64))),
    "cols must be a positive multiple of 16": lambda _: shared(64, 24),
    "SharedTile of 256x256 brings the block's shared memory to 262144": lambda _: [
        shared(256, 256) for _ in range(2)
    ],
    "source must be bfloat16, not float16": lambda t: shared(dtype="bfloat16").start_load(Tile(t.x)),
    "source must be a Tile": lambda t: shared().start_load(t.x),
    "target must be a Tile of one of the kernel's": lambda _: shared().store(shared()),
    "tile must be a Tile": lambda t: mma().load(t.x),
    "tile must be float32": lambda t: mma().atomic_add(Tile(t.x)),
    "axes must be two of": lambda t: Tile(t.x, axes=(1, 2)),
    r"origin is \(0,\), but odd has shape \(64, 60\): .* of 2": lambda t: Tile(t.odd, (0,)),
    "origin is 0, but odd has shape": lambda t: Tile(t.odd, 0),
    r"origin is \(0, 0, 0\), but odd has shape": lambda t: mma().load_row_values(t.odd, (0, 0, 0)),
    r"origin is \(0,\), but x has shape": lambda t: mma().store_row_values(mma().row_max(), t.x, (0,)),
    r"origin is \(0, 0, 0\): give a tuple of 2": lambda _: mma().scale_and_mask(origin=(0, 0, 0)),
    r"shape is \(1, 8, 8\): give a tuple of 2": lambda t: Tile(t.x, shape=(1, 8, 8)),
    "row_index's result is .* tuple of 1": lambda t: mma().load(Tile.gathered(t.x, lambda i: (0, i), 8)),
    "exp_diff needs floats, and the fragment is int32": lambda _: integers().exp_diff(integers().row_max()),
    "scale_and_mask needs floats": lambda _: integers().scale_and_mask(),
    "keep_spans needs floats": lambda _: integers().keep_spans(lambda row: Span(0, row)),
    "columns of a tile of x must be adjacent": lambda t: shared().start_load(Tile(t.x, axes=(1, 0))),
    "first column of a tile of x must be a multiple of 8": lambda t: shared().store(Tile(t.x, (0, 4))),
    "number of columns of a tile of odd": lambda t: shared().start_load(Tile(t.odd)),
    "stride of a tile of odd": lambda t: shared().start_load(Tile(t.odd, shape=(64, 56))),
    "would reach wait_loads": lambda _: on_one_warp(wait_loads),
    "would reach a SharedTile's copy": lambda t: on_one_warp(lambda: shared().store(Tile(t.x))),
    "would reach gemm": lambda _: on_one_warp(lambda: gemm(mma(), shared(), shared())),
    "would reach copy_to": lambda _: on_one_warp(
        lambda: mma(16, 16).copy_to(Fragment(FragmentLayout.contiguous(16, 16)))
    ),
    "k must be a Python integer from 1 to the 64 columns, not 65": lambda _: mma().row_top_k(65),
    "k must be .*, not 0": lambda _: mma().row_top_k(0),
    "k must be .*, not rows": lambda _: mma().row_top_k(ROWS),
    "a pick needs floats": lambda _: integers().row_argmax(),
    "no row reduction of 32x64 .* a strip": lambda _: mma(32).row_argmax(),
    "mask must be a Mask": lambda t: mma().row_argmax(Tile(t.x)),
    "origin is 5: give a tuple of 2": lambda _: mma().column_sum(origin=5),
    "would reach a reduction across warps": lambda _: on_one_warp(by_rows().column_sum),
    "only some of threads 0 to 7 would reach a shuffle": lambda _: on_three_lanes(
        Fragment(FragmentLayout.contiguous(4, 8, 8)).column_sum
    ),
    "float32 and in global memory": lambda t: mma().column_sum().atomic_add(Tile.row_vector(t.x)),
    "a Tile, such as": lambda t: mma().column_sum().store(t.x),
    "use Tile.row_vector for column sums": lambda t: mma().column_sum().store(Tile.column_vector(t.x)),
    "tile is a broadcast vector": lambda t: mma().store(Tile.row_vector(t.x)),
    "source is a broadcast vector": lambda t: shared().start_load(Tile.column_vector(t.x)),
    "use Tile.row_vector or Tile.column_vector": lambda _: Tile(T.alloc_shared((8,), F16)),
    r"origin is \(0,\), but x": lambda t: Tile.row_vector(t.x, (0,)),
    "axis must be one of the 2 dimensions of x": lambda t: mma().load_row_values(t.x, (0, 0), axis=2),
    "values must be row values": lambda _: mma().apply_with_rows(lambda *_: 0.0, mma().row_argmax()),
    "values are row values of .* other rows": lambda _: mma().apply_with_rows(T.max, by_rows().row_max()),
    "rows each lie within a warp": lambda _: ConditionalSoftmax(
        Fragment(FragmentLayout.contiguous(1, 128, 128))
    ),
    "must be a float32 fragment whose": lambda _: ConditionalSoftmax(mma(dtype=F16)),
    "must be a float32 fragment: copy_to": lambda _: ConditionalSoftmax(mma()).update(mma(dtype=F16)),
    "shifts are row values of": lambda _: ConditionalSoftmax(mma()).update(by_rows()),
    "would reach a ConditionalSoftmax's vote": lambda _: on_three_lanes(
        partial(ConditionalSoftmax(mma()).update, mma())
    ),
    "has no update_max": lambda _: ConditionalSoftmax(mma()).update_max(mma()),
    "has no exponentiate": lambda _: ConditionalSoftmax(mma()).exponentiate(mma()),
    "has no include": lambda _: ConditionalSoftmax(mma()).include(mma().row_max()),
    "has no merge": lambda _: ConditionalSoftmax(mma()).merge(OnlineSoftmax(mma())),
    "give T.Kernel threads=384, not 128": lambda _: WarpRoles(2),
    "consumers counts warpgroups": lambda _: WarpRoles(256),
}


@pytest.mark.parametrize("reason", PORTABLE)
def test_a_portable_block(reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        build(PORTABLE[reason])


@T.macro
def read_by_row(tile, m):
    for slot in tile.each_slot():
        row = tile.row(slot)
        m[slot] = m[row]


BY_ROW = {
    "loop": read_by_row,
    "apply": lambda tile, m: tile.apply(lambda value, row, column: value - m[row]),
    "column": lambda tile, m: tile.apply(lambda value, row, column: value - m[column]),
    "mask": lambda tile, m: tile.scale_and_mask(mask=Predicate(lambda row, column: m[row] > 0)),
    "spans": lambda tile, m: tile.keep_spans(lambda row: Span(0, T.cast(m[row], "int32"))),
    "constant": lambda tile, m: tile.apply(lambda value, row, column: value - m[2]),
}


@pytest.mark.parametrize("use", BY_ROW)
@pytest.mark.parametrize("make", [mma, by_rows, lambda: Fragment(FragmentLayout.coalesced(4, 128, 128))])
def test_row_values_that_are_indexed_by_row(make, use):
    for values in (Fragment.row_max, lambda tile: OnlineSoftmax(tile).finish().lse):
        with pytest.raises(ValueError, match=r"indexed by slot.*combine_rows") as caught:
            build(lambda _, values=values: BY_ROW[use](make(), values(make())))
        assert "m[" in str(caught.traceback[-2].statement)  # the user's line


def test_a_thread_count_that_does_not_fit():
    with pytest.raises(ValueError, match="threads must be a multiple of 32"):
        build(lambda t: shared().start_load(Tile(t.x)), threads=48)

    def half_a_warp(_):
        scores = Fragment(FragmentLayout.contiguous(4, 16, 16))
        ConditionalSoftmax(scores).update(scores)

    with pytest.raises(ValueError, match="vote needs whole warps"):
        build(half_a_warp, threads=16)

    def half_of_the_block(_):
        with when(T.get_thread_binding() < 64):
            Fragment(FragmentLayout.contiguous(1, 64, 64)).row_sum()

    with pytest.raises(ValueError, match="would reach a reduction across warps"):
        build(half_of_the_block)


def hopper(role, body):
    """`body` runs as a consumer, as a producer, or before either."""

    def program(t):
        t.roles = roles = WarpRoles(2)
        t.acc = lambda rows=128, cols=64, **options: Accumulator(roles, rows, cols, **options)
        t.half = lambda *shape: HalfFragment(t.acc(*shape), F16)
        t.tall, t.square = (SwizzledTile(roles, rows, 64, F16) for rows in (128, 64))
        t.other_type = SwizzledTile(roles, 64, 64, "bfloat16")
        t.wide = SwizzledTile(roles, 64, 192, F16)
        t.pipeline = TilePipeline(roles, 272, 32, F16)
        if role == "setup":
            body(t)
        roles.run(*((lambda: body(t)) if name == role else lambda: None for name in ("consumer", "producer")))

    return build(program, threads=384)


HOPPER = {
    "setup": {
        "producer_registers must be a multiple of 8": lambda _: WarpRoles(2, producer_registers=30),
        "dtype must be float16 or bfloat16": lambda t: TilePipeline(t.roles, 64, 64, "float32"),
        "swizzle must be 64 or 128": lambda t: SwizzledTile(t.roles, 64, 64, F16, swizzle=32),
        "cols=48.* cols of 32": lambda t: SwizzledTile(t.roles, 64, 48, F16),
        "rows=8,": lambda t: SwizzledTile(t.roles, 8, 32, F16),
        "tile of 4x128x256 brings": lambda t: TilePipeline(t.roles, 128, 256, F16, stages=4),
        "an Accumulator is a consumer's work": lambda t: t.acc(),
        "producers are 5": lambda t: t.roles.run(*[lambda: None] * 6),
        "must be functions": lambda t: t.roles.run(None),
        "would reach roles.run": lambda t: on_one_warp(lambda: t.roles.run(lambda: None)),
        "nobody hands out the tasks": lambda t: TileScheduler(t.roles, 0),
        "each_task is a job's loop": lambda t: TileScheduler(t.roles, 0).each_task().__enter__(),
        "roles.run was called before": lambda t: t.roles.run(lambda: None),
        "WarpRoles needs all of the block's shared memory": lambda _: shared(),
    },
    "producer": {
        "wait is a consumer's work": lambda t: t.pipeline.wait(0),
        "release is a consumer's work": lambda t: t.pipeline.release(0),
        "sync_consumers is a consumer's work": lambda t: t.roles.sync_consumers(),
        "PingPong is a consumer's work": lambda t: PingPong(t.roles),
        "TMA loads up to 256 rows": lambda t: t.pipeline.load(0, Tile(t.x)),
        "number of columns of a tile of odd": lambda t: t.pipeline.load(0, Tile(t.odd)),
    },
    "consumer": {
        "load is a producer's work": lambda t: t.pipeline.load(0, Tile(t.x)),
        "before roles.run": lambda t: SwizzledTile(t.roles, 64, 64, F16),
        "WarpRoles needs all": lambda _: Fragment(FragmentLayout.contiguous(1, 128, 128)).row_sum(),
        "inside `with PingPong": lambda t: PingPong(t.roles).turn().__enter__(),
        "rows=96: wgmma takes 64": lambda t: t.acc(96),
        "cols=264: wgmma needs a multiple of 8 up to 256": lambda t: t.acc(128, 264),
        "cols=24: wgmma needs a multiple of 16": lambda t: t.acc(128, 24, unroll=False),
        "no row reduction of 64x64 .* 2 strips": lambda t: t.acc(64).row_sum(),
        "factors are row values of 128x64": lambda t: t.acc(64, 128).scale_rows(t.acc().row_max()),
        "but is float32, 128x64": lambda t: t.acc(64, 128).add(t.acc()),
        "a of 128x64 times b of 128x64": lambda t: start_gemm(t.acc(), t.tall, t.tall),
        "no result of 128x32": lambda t: start_gemm(t.acc(128, 32), t.half(), t.square),
        "a is float16 and b is bfloat16": lambda t: start_gemm(t.acc(), t.half(), t.other_type),
        "result must be an Accumulator": lambda t: start_gemm(t.half(), t.tall, t.square),
        "a must be pipeline": lambda t: start_gemm(t.acc(), t.acc(), t.square),
        "b must be pipeline": lambda t: start_gemm(t.acc(), t.tall, t.pipeline),
        "cannot be transposed": lambda t: start_gemm(t.acc(), t.half(), t.square, transpose_a=True),
        "or in strips": lambda t: start_gemm(t.acc(64), t.half(64), t.square),
        "inside b's lines of 64": lambda t: start_gemm(t.acc(64), t.square, t.square),
        "no total to store": lambda t: t.acc().column_sum().store(Tile(t.x)),
        "name at least one": lambda _: wait_gemm(),
        "source must be an Accumulator": lambda _: HalfFragment(by_rows(), F16),
        "bfloat16, not float32": lambda t: HalfFragment(t.acc(), "float32"),
        "target must be 128x64 of float16": lambda t: t.half().store(t.square),
        "inside target's lines of 64": lambda t: t.half(64, 192).store(t.wide),
        "needs a multiple of 32": lambda t: t.half(128, 48).store(Tile(t.x)),
    },
}


@pytest.mark.parametrize(("role", "reason"), [(role, reason) for role in HOPPER for reason in HOPPER[role]])
def test_a_hopper_block(role, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        hopper(role, HOPPER[role][reason])


def read(t):
    with t.scheduler.each_task():
        T.evaluate(0)


def hand_out(t):
    t.scheduler.run((ROWS,), t.counter)


def idle(_):
    pass


# The consumer's job and the producers', for a scheduler that expects one producer to read it.
SCHEDULED = {
    "producers=1, but 0 producer warps": (read, hand_out),
    "producers=1, but 2 producer warps": (read, read, read, hand_out),
    "would wait for the consumers": (idle, read, hand_out),
    "run is a producer's work": (hand_out, read),
    "several warps would call scheduler.run": (read, read, hand_out, hand_out),
    "only one of run and each_task": (read, lambda t: (read(t), hand_out(t))),
    "the tasks pass only once": (lambda t: (read(t), read(t)), read, hand_out),
    "grid must be a tuple of 1 to 3 sizes, not 4": (read, lambda t: t.scheduler.run(4, t.counter)),
    "grid must be a tuple of 1 to 3": (read, lambda t: t.scheduler.run((1, 1, 1, 1), t.counter)),
    "counter must be a parameter": (read, lambda t: t.scheduler.run((4,), T.alloc_local((1,), "int32"))),
}


def persistent(jobs, grid=(2,)):
    def start(counter):
        roles = WarpRoles(1)
        t = SimpleNamespace(scheduler=TileScheduler(roles, producers=1), counter=counter)
        roles.run(*(partial(job, t) for job in jobs))

    @kernel
    def misused(counter: T.Tensor((1,), "int32")):
        with T.Kernel(*grid, threads=256):
            start(counter)


@pytest.mark.parametrize("reason", SCHEDULED)
def test_a_tile_scheduler(reason):
    with pytest.raises(ValueError, match=reason):
        persistent(SCHEDULED[reason])


def test_a_persistent_grid_has_one_dimension():
    persistent((read, read, hand_out))
    with pytest.raises(ValueError, match="grid has one dimension"):
        persistent((read, read, hand_out), grid=(2, 2))


@pytest.mark.parametrize("block", [shared, lambda: WarpRoles(1)])
def test_a_block_that_needs_the_kernel_decorator(block):
    with pytest.raises(ValueError, match=r"decorated with blocks\.kernel"):

        @T.prim_func
        def plain(x: T.Tensor((1,), F16)):
            with T.Kernel(1, threads=256):
                _ = block()


def test_parameters_that_tilelang_would_confuse():
    Vector = T.Tensor((1,), F16)

    @T.prim_func
    def plain(x: Vector, y: Vector):
        with T.Kernel(1, threads=1):
            y[0] = x[0]

    with pytest.raises(ValueError, match="several parameters named y"):
        launch(plain, torch.ones(1), torch.ones(1))
    with pytest.raises(TypeError, match="annotate count with"):

        @kernel
        def untyped(x: Vector, count: int): ...

    with pytest.raises(TypeError, match=r"annotate scale with T\.float32"):

        @kernel
        def narrow(x: Vector, scale: T.bfloat16): ...


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (halves(4, 80)[:, 4:68], "x has strides .* starts 4 elements off"),
        (halves(4, 68)[:, :64], r"x has strides \(68, 1\)"),
        (halves(4, 64)[:, :60], r"x.shape\[1\] is 60"),
    ],
)
def test_an_argument_that_breaks_a_copys_alignment(x, reason):
    with emulate("sm_80"), pytest.raises(ValueError, match=reason):
        launch(build(lambda t: shared().start_load(Tile(t.x))), x, halves(64, 60))


@pytest.mark.parametrize(
    ("x", "odd", "reason"),
    [
        (halves(4, 64), halves(64, 30), r"odd has shape \(64, 30\), but .* requires \(64, 60\)"),
        (halves(4, 60), halves(60), r"odd has shape \(60,\), but .* requires \(64, 60\)"),
        (halves(2, 4, 64), halves(64, 60), r"x has shape \(2, 4, 64\), but .* requires \(any, any\)"),
        (halves(4, 64), halves(64, 64)[:, :60], r"odd.stride\(0\) is 64, but .* requires 60"),
    ],
)
def test_an_argument_of_another_shape(x, odd, reason):
    with emulate("sm_80"), pytest.raises(ValueError, match=reason):
        launch(build(lambda t: shared().start_load(Tile(t.x))), x, odd)


def test_an_argument_that_breaks_the_promise_of_vector():
    with emulate("sm_80"), pytest.raises(ValueError, match="aligned vectors of 2"):
        launch(build(lambda t: mma().load(Tile(t.x, vector=2))), halves(4, 65)[:, :64], halves(64, 60))


def test_a_gpu_that_cannot_run_the_kernel():
    arguments = halves(4, 64), halves(64, 60)
    with emulate("sm_100a"), pytest.raises(ValueError, match=r"blocks\.sm90, which sm_100a cannot run"):
        launch(hopper("setup", lambda _: None), *arguments)
    with emulate("sm_86"), pytest.raises(ValueError, match=r"131072 bytes .* sm_86 gives a block 101376"):
        launch(build(lambda _: shared(256, 256)), *arguments)
