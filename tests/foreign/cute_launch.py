"""Runs kernels of the CuTe DSL in the emulator, from their own compiled host code.

That code works out the grid, the parameters and the tensor maps, so nothing here knows any one kernel.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from ctypes import POINTER, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from unittest import mock

import torch
import tvm_ffi
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.flash4 import SETTINGS
from fused_softmax.emulator.driver import encode_tensor_map
from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.compiling.cxx import find_compiler
from fused_softmax.runtime.launching.cuda.host import Geometry, TensorMap

_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALISATION = 4, 6  # cudaLaunchAttributeID
_DLPACK_CUDA = 2
_OTHER_AXIS = {"ctaid.x": "ctaid.y", "ctaid.y": "ctaid.x"}
_TENSOR_MAP_BYTES = 128
_DATA_TYPES = {6: (6, 2), 7: (7, 4), 10: (9, 2)}  # the hardware's -> CUtensorMapDataType, and its bytes


class _Attribute(ctypes.Structure):  # cudaLaunchAttribute
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):  # cudaLaunchConfig_t
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_size_t),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_OnLaunch = ctypes.CFUNCTYPE(c_int, POINTER(_Config), POINTER(c_void_p))


@contextmanager
def compiling_for(machine, settled=()):
    """Inside this context, what `cute.compile` returns takes CPU tensors and runs on `machine`.

    Enter it in a process of its own: the compiler reads its settings on import.
    """
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SETTINGS, CUTE_DSL_DUMP_DIR=folder, QUACK_CACHE_ENABLED="0")
        from cutlass import cute

        def compile_for_emulator(*arguments, **options):
            return _Function(
                compile_for_gpu(*arguments, **options), tempfile.mkdtemp(dir=folder), machine, settled
            )

        compile_for_gpu = cute.compile
        with mock.patch.object(cute, "compile", compile_for_emulator):
            yield


class _Function:
    def __init__(self, compiled, folder, machine, settled):
        self._machine, self._settled = machine, settled
        # quack's clusters lie along y and the emulator's along x, so those axes of the grid change places.
        ptx = re.sub(r"ctaid\.[xy]", lambda axis: _OTHER_AXIS[axis[0]], compiled.__ptx__)
        self._kernel = PtxKernel(ptx, re.search(r"\.entry (\w+)", ptx)[1])

        host_code, library = Path(folder, "host.o"), Path(folder, "host.so")
        compiled.export_to_c(str(host_code), "call")
        runtime = Path(__file__).with_name("cute_runtime.h")
        sources = [host_code, "-xc++", "-w", runtime]
        subprocess.run(
            [find_compiler(), "-shared", "-fPIC", "-Wl,-Bsymbolic", *sources, "-o", library], check=True
        )
        self._module = tvm_ffi.load_module(str(library))
        self._on_launch = c_void_p.in_dll(ctypes.CDLL(str(library)), "on_launch")

    def __call__(self, *arguments):
        launches = []

        @_OnLaunch
        def note(config, params):
            sizes = [size for _, size in self._kernel.params.variables]
            values = [ctypes.string_at(params[index], size) for index, size in enumerate(sizes)]
            launches.append((_geometry(config.contents), values))
            return 0

        self._on_launch.value = ctypes.cast(note, c_void_p).value
        self._module["call"](*tree_map_only(torch.Tensor, _labelled_cuda, arguments))
        ((geometry, values),) = launches
        values = [_recoded(value) if len(value) == _TENSOR_MAP_BYTES else value for value in values]
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        self._machine.launch(self._kernel, geometry, values, tensors, self._settled)


def _labelled_cuda(tensor):
    """The host code refuses a tensor of any other device. In a DLTensor, the device follows the address."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    c_int.from_address(address + ctypes.sizeof(c_void_p)).value = _DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


def _geometry(config):
    attributes = {each.id: tuple(each.value) for each in config.attributes[: config.attribute_count]}
    cluster = attributes.get(_CLUSTER_DIMENSION, (1, 1, 1))[1]
    programmatic = bool(attributes.get(_PROGRAMMATIC_SERIALISATION, (0,))[0])
    x, y, z = config.grid
    return Geometry((y, x, z), tuple(config.block), config.shared_bytes, (cluster, 1, 1), programmatic)


def _recoded(tensor_map):
    """The host code writes a tensor map in the hardware's format, without the driver. This makes it ours."""
    bits = int.from_bytes(tensor_map, "little")

    def fields(start, width, count=1):
        return [bits >> (start + width * index) & (2**width - 1) for index in range(count)]

    (base,), (last_axis,), (data_type,), (swizzle,) = (
        fields(0, 64),
        fields(68, 3),
        fields(71, 4),
        fields(77, 2),
    )
    rank, (dtype, element_bytes) = last_axis + 1, _DATA_TYPES[data_type]
    strides = (element_bytes, *(16 * stride for stride in fields(96, 32, last_axis)))
    extents = tuple(last + 1 for last in fields(256, 32, rank))
    box = tuple(last + 1 for last in fields(440, 8, rank))
    return encode_tensor_map(
        TensorMap(dtype, "base", extents, strides, box, (1,) * rank, (0, swizzle, 0, 0)), base
    )
