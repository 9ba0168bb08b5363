"""The fake driver's callbacks, which run a cubin's own PTX in the emulator."""

import ctypes
import functools
import re
import struct
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from cuda.bindings.driver import CUresult

from fused_softmax.emulator.driver import ELEMENT_BYTES, check_launch, encode_tensor_map
from fused_softmax.emulator.errors import EmulationError
from fused_softmax.emulator.machine import Executable, Schedule
from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.launching.cuda.host import Geometry, TensorMap
from tests.fake_gpu import library

_MAP_BYTES = 128
_READ_AHEAD_BIT, _READ_AHEAD_BYTES = 1 << 21, 128 * 1024  # as `point_at` in driver.h explains


class Launched(NamedTuple):
    """A launch that the driver accepted. The default stream is 0."""

    name: str
    geometry: Geometry
    device: int
    context: int
    stream: int
    thread: int


class _Launch(ctypes.Structure):  # fake::Launch in driver.h
    _fields_ = (
        *((name, c_void_p) for name in ("kernel", "context", "stream")),
        ("params", POINTER(c_void_p)),
        ("device", c_int),
        *((name, c_uint * 3) for name in ("grid", "block", "cluster")),
        *((name, c_uint) for name in ("shared_bytes", "programmatic", "cooperative")),
    )


launched = []  # every `Launched` so far
captured = []  # for each launch in a capture: how many of PyTorch's operations came before it, and its replay

_gpus = []
_ptx = {}  # by library
_kernels = {}  # the PTX and the name, by handle
_tensor_maps = []  # an encoded map's third word is its index here


class _RefusalError(Exception):
    def __init__(self, status, rule):
        super().__init__(rule)
        self.status = status


def install(gpus):
    _gpus[:] = gpus
    fake = library()
    fake.fake_block_at.argtypes, fake.fake_block_at.restype = [c_void_p, c_int, POINTER(c_size_t)], c_void_p
    fake.fake_current_stream.restype = fake.fake_capturing_stream.restype = c_size_t
    callbacks = dict(library=_on_library, kernel=_on_kernel, launch=_on_launch, tensor_map=_on_tensor_map)
    for name, callback in callbacks.items():
        c_void_p.in_dll(fake, f"fake_on_{name}").value = ctypes.cast(callback, c_void_p).value


def _callback(failure, *types):
    """Makes a function the driver's callback. What it raises becomes a status, by default `failure`."""

    def wrap(function):
        def guarded(*arguments):
            try:
                function(*arguments)
            except BaseException as error:  # ctypes would print it, and report success
                status = error.status if isinstance(error, _RefusalError) else failure
                return library().fake_refuse(int(status), (str(error) or repr(error)).encode())
            return 0

        return CFUNCTYPE(c_int, *types)(guarded)

    return wrap


@_callback(CUresult.CUDA_ERROR_INVALID_IMAGE, c_void_p, c_void_p)
def _on_library(handle, cubin):
    """A cubin that is compiled with -lineinfo carries its PTX, each line ending in a null."""
    _ptx[handle] = _elf_section(cubin, b".nv_debug_ptx_txt").decode().replace("\0", "\n")


def _elf_section(image, wanted):
    def read(layout, offset):
        return struct.unpack(layout, ctypes.string_at(image + offset, struct.calcsize(layout)))

    table, entry_bytes, count, names_index = read("<Q10xHHH", 0x28)
    sections = [read("<I20xQQ", table + index * entry_bytes) for index in range(count)]
    names = image + sections[names_index][1]
    for name, offset, size in sections:
        if ctypes.string_at(names + name) == wanted:
            return ctypes.string_at(image + offset, size)
    raise LookupError(f"the cubin has no section {wanted}")


@_callback(CUresult.CUDA_ERROR_NOT_FOUND, c_void_p, c_void_p, c_char_p)
def _on_kernel(handle, library_handle, name):
    _kernels[handle] = _ptx[library_handle], name.decode()


@functools.cache
def _executable(ptx, name):
    return Executable(PtxKernel(ptx, name))


_WIDE, _NARROW = POINTER(c_uint64), POINTER(c_uint)


@_callback(
    CUresult.CUDA_ERROR_INVALID_VALUE,
    *(c_void_p, c_int, c_int, c_void_p, _WIDE, _WIDE, _NARROW, _NARROW, c_int, c_int, c_int, c_int),
)
def _on_tensor_map(place, dtype, rank, address, extents, strides, box, steps, *modes):
    arrays = extents[:rank], [ELEMENT_BYTES[dtype], *strides[: rank - 1]], box[:rank], steps[:rank]
    described = TensorMap(dtype, "", *map(tuple, arrays), modes)
    encode_tensor_map(described, address or 0)  # checks the limits
    _tensor_maps.append(described)
    c_uint64.from_address(place + 16).value = _tensor_maps.index(described)


@_callback(CUresult.CUDA_ERROR_LAUNCH_FAILED, POINTER(_Launch))
def _on_launch(pointer):
    launch = pointer.contents
    device, stream = launch.device, launch.stream or 0
    ptx, name = _kernels[launch.kernel]
    geometry = Geometry(
        tuple(launch.grid),
        tuple(launch.block),
        launch.shared_bytes,
        tuple(launch.cluster),
        bool(launch.programmatic),
        bool(launch.cooperative),
    )
    if re.search(r"\.target (\w+)", ptx)[1] != _gpus[device].arch:
        raise _RefusalError(CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for another architecture")
    # A driver would accept this, and the kernel would race with PyTorch's.
    if stream != library().fake_current_stream(device):
        raise _RefusalError(CUresult.CUDA_ERROR_INVALID_HANDLE, "the stream is not PyTorch's current one")
    launched.append(Launched(name, geometry, device, launch.context, stream, threading.get_ident()))

    executable = _executable(ptx, name)
    check_launch(_gpus[device], executable.kernel, geometry)
    sizes = [size for _, size in executable.kernel.params.variables]
    values = [ctypes.string_at(launch.params[index], size) for index, size in enumerate(sizes)]
    run = functools.partial(_run, executable, geometry, values, device)
    run()
    if stream and stream == library().fake_capturing_stream():
        captured.append((library().fake_captured_count(), run))


def _run(executable, geometry, values, device):
    """The kernel may touch only those allocations of its own device that its parameters point into."""
    params = bytearray(executable.kernel.params.end)
    regions = set()
    for (offset, size), value in zip(executable.kernel.params.variables, values, strict=True):
        region = _allocation_at(int.from_bytes(value[:8], "little"), device)
        regions.add(region)
        params[offset : offset + size] = _for_the_emulator(value, region) if size == _MAP_BYTES else value
    executable.run(geometry, bytes(params), list(filter(None, regions)), Schedule("random"))


def _allocation_at(address, device):
    size = c_size_t()
    start = library().fake_block_at(address, device, size)
    return range(start, start + size.value) if start else range(0)


def _for_the_emulator(tensor_map, allocation):
    address, flags, index = struct.unpack_from("3Q", tensor_map)
    if flags & _READ_AHEAD_BIT and address + _READ_AHEAD_BYTES > allocation.stop:
        raise EmulationError("a tensor map lets TMA read ahead, past the end of its tensor's memory")
    return encode_tensor_map(_tensor_maps[index], address)
