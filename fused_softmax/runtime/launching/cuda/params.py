"""A launch's parameters in host memory, laid out so that a call rewrites only its tensors' addresses."""

import ctypes
import struct

from cuda.bindings import driver as cuda

from fused_softmax.runtime.launching.cuda import driver
from fused_softmax.runtime.launching.cuda.host import WORD_BYTES, Param, TensorMap
from fused_softmax.runtime.spec import Tensors

_MAP_BYTES = 128
_BLACKWELL_MAJORS = (10, 11, 12)  # of the compute capability
_SMALL_TENSOR_BYTES = 128 * 1024
_READ_AHEAD_BIT = 1 << 21  # of a tensor map's second word


class Params:
    """One launch's parameters. `address` is that of the array of pointers that `cuLaunchKernelEx` takes."""

    def __init__(self, params: list[Param], device: int) -> None:
        self._tensors = list(dict.fromkeys(each for each in params if isinstance(each, str)))
        scalars = list(dict.fromkeys(each for each in params if isinstance(each, bytes)))
        maps = {each: _EncodedMap(each, device) for each in params if isinstance(each, TensorMap)}
        self._maps = list(maps.values())

        # The tensors' addresses come first, so that one `pack_into` writes them all.
        in_words: list[Param] = [*self._tensors, *scalars]
        self._words = (ctypes.c_uint64 * len(in_words))()
        self._words[len(self._tensors) :] = [int.from_bytes(each, "little") for each in scalars]
        self._pack = struct.Struct("Q" * len(self._tensors)).pack_into

        first_word = ctypes.addressof(self._words)
        places: dict[Param, int] = {each: first_word + WORD_BYTES * at for at, each in enumerate(in_words)}
        places.update((described, encoded.place) for described, encoded in maps.items())
        self._pointers = (ctypes.c_void_p * len(params))(*(places[each] for each in params))
        self.address = ctypes.addressof(self._pointers)

    def point_at(self, tensors: Tensors) -> None:
        """Writes this call's addresses into the parameters and the tensor maps."""
        addresses = []
        for name in self._tensors:  # quicker than a comprehension
            addresses.append(tensors[name].data_ptr())
        self._pack(self._words, 0, *addresses)
        for encoded in self._maps:
            address = tensors[encoded.tensor].data_ptr()
            if address != encoded.tensor_address:
                encoded.point_at(address)


class _EncodedMap:
    """A tensor map as the driver encodes it, at the host address `place`."""

    def __init__(self, described: TensorMap, device: int) -> None:
        self.tensor = described.tensor
        self.tensor_address: int | None = None
        self._described = described
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        start = ctypes.addressof(self._memory)
        self.place = start + -start % _MAP_BYTES  # the driver needs it aligned
        self._map = cuda.CUtensorMap(_ptr=self.place)
        self._must_not_read_ahead = _span_bytes(described) < _SMALL_TENSOR_BYTES and _is_blackwell(device)

    def point_at(self, address: int) -> None:
        if self.tensor_address is None:
            status = self._encode(address)
        else:
            (status,) = cuda.cuTensorMapReplaceAddress(self._map, address)
        if status:
            self.tensor_address = None
            shape = f"extents {self._described.extents} and strides {self._described.strides}"
            raise driver.failure(f"the tensor map of {self.tensor}, with {shape},", status)
        if self._must_not_read_ahead:
            # On Blackwell, drivers can set this bit for a small strided tensor, and TMA then faults past its
            # end. Clearing it is the workaround in NVIDIA's release notes for driver 595.71.05.
            ctypes.c_uint64.from_address(self.place + WORD_BYTES).value &= ~_READ_AHEAD_BIT
        self.tensor_address = address

    def _encode(self, address: int) -> int:
        described = self._described
        interleave, swizzle, promotion, fill = described.modes
        status, encoded = cuda.cuTensorMapEncodeTiled(
            cuda.CUtensorMapDataType(described.dtype),
            len(described.extents),
            address,
            [cuda.cuuint64_t(extent) for extent in described.extents],
            [cuda.cuuint64_t(stride) for stride in described.strides[1:] or (0,)],  # never a null array
            [cuda.cuuint32_t(side) for side in described.box],
            [cuda.cuuint32_t(step) for step in described.steps],
            cuda.CUtensorMapInterleave(interleave),
            cuda.CUtensorMapSwizzle(swizzle),
            cuda.CUtensorMapL2promotion(promotion),
            cuda.CUtensorMapFloatOOBfill(fill),
        )
        if not status:
            ctypes.memmove(self.place, encoded.getPtr(), _MAP_BYTES)
        return status


def _span_bytes(described: TensorMap) -> int:
    """Returns the bytes from a tensor's first to its last."""
    axes = zip(described.extents, described.strides, strict=True)
    return described.strides[0] + sum((extent - 1) * stride for extent, stride in axes)


def _is_blackwell(device: int) -> bool:
    major = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    return driver.call(cuda.cuDeviceGetAttribute, major, device) in _BLACKWELL_MAJORS
