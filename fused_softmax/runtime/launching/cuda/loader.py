"""Runs a program on CUDA tensors: on their device, in the caller's context, on PyTorch's current stream.

A cubin is loaded as a library, which belongs to no context. The driver runs its kernels in the context of the
stream, or for the default stream in the current one. So no handle here goes stale with a green context.
"""

import threading
from typing import Any

from cuda.bindings import driver as cuda

from fused_softmax.runtime.compiling import cuda_code
from fused_softmax.runtime.launching.cuda import driver
from fused_softmax.runtime.launching.cuda.host import Geometry, HostProgram, KernelCall
from fused_softmax.runtime.launching.cuda.params import Params
from fused_softmax.runtime.spec import Arguments, Kernel, Launch, Spec, Tensors
from fused_softmax.torch_internals import current_stream_getter

PORTABLE_CLUSTER = 8  # blocks; a kernel must opt in to more
# The first versions of the driver that can load a kernel during a graph's capture, and that take a library's
# kernel in an occupancy query.
_LOADS_DURING_CAPTURE = 12030
_QUERIES_KERNELS = 12080


class ClusterTooLarge(RuntimeError):
    """The context has too few SMs for a launch's clusters, as a green context or a MIG slice may."""

    def __init__(self, call: KernelCall, largest: int) -> None:
        super().__init__(
            f"{call.name} has clusters of {call.geometry.cluster} blocks, and this GPU or context has room "
            f"for {largest}: use smaller clusters"
        )
        self.largest = largest


def load(spec: Spec, arch: str) -> Kernel:
    """Compiles a spec's kernel. It leaves the driver alone until the first launch, so it needs no GPU."""
    translation = cuda_code.translation(spec, arch)
    return CudaKernel(HostProgram(translation), Library(cuda_code.cubin(translation, arch)))


class Library:
    """A cubin, which the driver gets on first use and keeps for good."""

    def __init__(self, cubin: bytes) -> None:
        self._cubin = cubin
        self._handle = None
        self._shared_bytes: dict[tuple[str, int], int] = {}  # allowed so far, by kernel and device
        self._loading = threading.Lock()

    def kernel(self, call: KernelCall, device: int, stream: int) -> Any:
        """Returns the call's `CUkernel`, ready for launches on `device`, which must be the current one."""
        with self._loading:
            allowed = self._shared_bytes.get((call.name, device))
            if allowed is None:
                _check_can_load(call.name, stream)
            if self._handle is None:
                self._handle = driver.call(cuda.cuLibraryLoadData, self._cubin, [], [], 0, [], [], 0)
            kernel = driver.call(cuda.cuLibraryGetKernel, self._handle, call.name.encode())
            if allowed is None or allowed < call.geometry.dynamic_shared_bytes:
                _opt_in(kernel, call.geometry, device)
                self._shared_bytes[call.name, device] = call.geometry.dynamic_shared_bytes
        return kernel


class CudaKernel:
    """A compiled GPU program. Calling it binds a call's arguments, and returns their launch."""

    def __init__(self, host: HostProgram, library: Library) -> None:
        self._host = host
        self._library = library

    def __call__(self, arguments: Arguments) -> Launch:
        calls = self._host.bind(arguments)
        first_tensor = self._host.tensors[0]
        stream_of = current_stream_getter()
        by_device: dict[int, list[_Launcher]] = {}

        def enqueue(tensors: Tensors, device: int) -> None:
            stream = stream_of(device)
            if device not in by_device:
                by_device[device] = [
                    _Launcher(self._library.kernel(call, device, stream), call, device) for call in calls
                ]
            for launcher in by_device[device]:
                launcher.enqueue(tensors, stream)

        def launch(tensors: Tensors) -> None:
            device = tensors[first_tensor].get_device()
            if driver.is_current(device):
                enqueue(tensors, device)
            else:
                with driver.in_primary_context(device):
                    enqueue(tensors, device)

        return launch


class _Launcher:
    """One kernel call on one device, with everything but its addresses and stream already set."""

    def __init__(self, kernel: Any, call: KernelCall, device: int) -> None:
        self._kernel = kernel
        self._as_function = cuda.CUfunction(int(kernel))  # a launch takes either kind of handle
        self._call = call
        self._has_clusters = call.geometry.cluster > 1
        self._params = Params(call.params, device)
        self._config = driver.launch_config(call.geometry)
        self._stream = 0
        self._in_use = threading.Lock()  # until the driver has copied the parameters

    def enqueue(self, tensors: Tensors, stream: int) -> None:
        with self._in_use:
            self._params.point_at(tensors)
            if stream != self._stream:
                self._config.hStream = stream
                self._stream = stream
            if self._has_clusters:
                self._check_clusters_fit()
            (status,) = cuda.cuLaunchKernelEx(self._config, self._as_function, self._params.address, 0)
        if status:
            raise driver.failure(f"the launch of {self._call.name} with {self._call.geometry}", status)

    def _check_clusters_fit(self) -> None:
        """Asks at every launch, because each context has its own SMs, and its handle may be reused."""
        function = self._as_function
        if driver.version() < _QUERIES_KERNELS:  # PyTorch has no green contexts there
            function = driver.call(cuda.cuKernelGetFunction, self._kernel)
        largest = driver.call(cuda.cuOccupancyMaxPotentialClusterSize, function, self._config)
        if largest < self._call.geometry.cluster:
            raise ClusterTooLarge(self._call, largest)


def _opt_in(kernel: Any, geometry: Geometry, device: int) -> None:
    """Allows the kernel its shared memory and its cluster size, in every context of the device."""
    names = cuda.CUfunction_attribute
    wanted = {names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: geometry.dynamic_shared_bytes}
    if geometry.cluster > PORTABLE_CLUSTER:
        wanted[names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    for attribute, value in wanted.items():
        driver.call(cuda.cuKernelSetAttribute, attribute, value, kernel, device)


def _check_can_load(name: str, stream: int) -> None:
    if driver.version() < _LOADS_DURING_CAPTURE and driver.is_capturing(stream):
        raise RuntimeError(
            f"a driver before CUDA 12.3 cannot load {name} while a CUDA graph is being captured: make the "
            "same call once before the capture, or update the driver"
        )
