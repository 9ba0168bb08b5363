"""`torch.cuda` for the fake GPU: what a CPU build of PyTorch leaves out, over the back end in native/."""

from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p
from types import SimpleNamespace

import torch
from cuda.bindings import driver as cuda
from torch.cuda._utils import _get_device_index

from fused_softmax.runtime.launching.cuda import driver
from tests.fake_gpu import execution, library

_CUDA = int(torch.autograd.DeviceType.CUDA)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **known):
        if known:
            return super().__new__(cls, **known)
        return super().__new__(cls, torch.device("cuda", _get_device_index(device, optional=True)))

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False):
        return torch.Event("cuda", enable_timing=enable_timing)  # its methods refuse a subclass


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = torch.cuda.current_stream().cuda_stream
        if not stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        execution.captured.clear()
        self._first = library().fake_captured_count()
        library().fake_begin_capture(c_void_p(stream))

    def capture_end(self):
        if not library().fake_end_capture():
            raise RuntimeError("operation failed due to a previous error during capture")
        self._launches = [*execution.captured, (library().fake_captured_count(), lambda: None)]

    def replay(self):
        """Runs PyTorch's operations and our launches in their order, at the addresses that they had."""
        done = self._first
        for operations, launch in self._launches:
            status = library().fake_replay(c_size_t(done), c_size_t(operations))
            if status:
                raise driver.failure("a graph's replay", cuda.CUresult(status))
            launch()
            done = operations


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    with torch.cuda.stream(stream or Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


class GreenContext:
    def __init__(self, num_sms, device_id=None):
        self._device = _get_device_index(device_id, optional=True)
        self._context = library().fake_green_context(self._device, num_sms)

    @classmethod
    def create(cls, **options):
        return cls(**options)

    def set_context(self):
        driver.call(cuda.cuCtxPushCurrent, self._context)

    def pop_context(self):
        driver.call(cuda.cuCtxPopCurrent)

    def Stream(self):
        handle = library().fake_new_stream(c_void_p(self._context))
        return Stream(stream_id=handle, device_index=self._device, device_type=_CUDA)


def driver_version():
    """Its `value` can be set: 12020 is CUDA 12.2."""
    return c_int.in_dll(library(), "fake_driver_version")


def install(gpus):
    fake = library()
    fake.fake_green_context.restype = fake.fake_new_stream.restype = c_void_p
    sync_debug_mode = c_int.in_dll(fake, "fake_sync_debug_mode")
    driver.call(cuda.cuCtxPushCurrent, driver.call(cuda.cuDevicePrimaryCtxRetain, 0))

    private = dict(
        _cuda_getDevice=torch._C._accelerator_getDeviceIndex,
        _cuda_setDevice=torch._C._accelerator_setDeviceIndex,
        _cuda_getCurrentRawStream=lambda device: fake.fake_current_stream(device),  # Dynamo hashes it
        _cuda_getCurrentStream=lambda device: (fake.fake_current_stream(device), device, _CUDA),
        _cuda_getDefaultStream=lambda device: (0, device, _CUDA),
        _cuda_setStream=lambda **fields: torch._C._accelerator_setStream(torch.Stream(**fields)),
        _cuda_synchronize=torch.accelerator.synchronize,
        _cuda_emptyCache=lambda: None,
        _cuda_get_sync_debug_mode=lambda: sync_debug_mode.value,
        _cuda_set_sync_debug_mode=lambda mode: setattr(sync_debug_mode, "value", mode),
    )
    public = dict(
        _initialized=True,
        _get_device_properties=lambda device: _properties(gpus[device]),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda device: _exchange_device(device),  # Dynamo tells them apart
        is_available=lambda: True,
        device_count=lambda: len(gpus),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=_is_capturing,
        # Random numbers come from the CPU's generator, which `torch.manual_seed` seeds.
        default_generators=(torch.default_generator,) * len(gpus),
        Stream=Stream,
        Event=Event,
        CUDAGraph=CUDAGraph,
        graph=graph,
        GreenContext=GreenContext,
    )
    vars(torch._C).update(private)
    vars(torch.cuda).update(public)
    vars(torch.cuda.random).update(device_count=public["device_count"])


def _properties(gpu):
    return SimpleNamespace(
        name=f"Fake {gpu.arch}",
        major=gpu.capability // 10,
        minor=gpu.capability % 10,
        multi_processor_count=gpu.processors,
        shared_memory_per_block_optin=gpu.shared_bytes,
        total_memory=2**36,
    )


def _exchange_device(device):
    previous = torch.cuda.current_device()
    if device >= 0:
        torch.cuda.set_device(device)
    return previous


def _is_capturing():
    stream = torch.cuda.current_stream().cuda_stream
    return stream != 0 and driver.is_capturing(stream)
