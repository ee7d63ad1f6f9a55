"""A CUDA driver that needs no GPU. It has the real enums and structs, and runs no kernel."""

import functools
import threading
from typing import NamedTuple

import pytest

from fused_groupnorm import compat
from fused_groupnorm.jit import compiler
from fused_groupnorm.jit.library import ENTRY_POINT

from hardware import GPUS

cuda = pytest.importorskip("cuda.bindings.driver")
runtime = pytest.importorskip("fused_groupnorm.jit.driver")

INDEX = 1  # of the GPU; not 0, which a forgotten index would be too
NO_CONTEXT, PRIMARY, GREEN, NOT_GREEN, OTHER_GPUS, OTHER_GPUS_GREEN = range(0, 600, 100)
DEFAULT_STREAM, OTHER_STREAM, GREEN_STREAM = 0, 7, 8


class Launch(NamedTuple):
    variant: object
    context: int
    stream: int
    grid: tuple
    block: tuple
    shared_bytes: int
    attributes: dict
    parameters: int


class DriverError(Exception):
    """Becomes the status of a call."""


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.stream = [], DEFAULT_STREAM


def _call(*, needs_context=False, results=1):
    """Replies as cuda-bindings does: a status, and then the results, which are None on failure."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            self.calls.append(method.__name__)
            try:
                if method.__name__ in self.failures:
                    raise DriverError(self.failures[method.__name__])
                if needs_context and self.context == NO_CONTEXT:
                    raise DriverError("CUDA_ERROR_INVALID_CONTEXT")
                status, result = "CUDA_SUCCESS", method(self, *arguments)
            except DriverError as error:
                status, result = str(error), None
            return getattr(cuda.CUresult, status), *[result] * results

        return call

    return decorate


class StandInDriver:
    """A test may change any of the attributes at any time."""

    def __init__(self, monkeypatch):
        self.capability = 90
        self.version = 13000
        self.limits = GPUS["H100"]
        self.green_limits = self.limits._replace(sm_count=16, cluster_size=4)
        self.attributes = {}  # by name, in place of what follows from the above
        self.blocks_per_sm = 2  # of any kernel
        self.failures = {}  # the name of a status, by the name of the function that returns it
        self.refuses = lambda launch: None  # or the name of a status
        self.on_compile = lambda: None

        self.thread = _Thread()
        self.calls, self.compiled, self.launches, self.refused = [], [], [], []
        self.modules = []  # the variant of each; a function has its module's number
        self.function_attributes = {}

        monkeypatch.setattr(runtime, "driver", self)
        monkeypatch.setattr(compat, "current_raw_stream", self._current_raw_stream)
        monkeypatch.setattr(compiler, "binary_for", self._binary_for)
        monkeypatch.setattr(compiler, "nvrtc_version", lambda: (12, 6))
        monkeypatch.setattr(compiler, "target_for", lambda capability, *_: f"sm_{capability}")

    def __getattr__(self, name):
        if not name.startswith("CU"):  # no call may reach a real GPU
            raise AttributeError(name)
        return getattr(cuda, name)

    def open(self):
        return runtime.Gpu(INDEX)

    @property
    def context(self):
        return self.thread.contexts[-1] if self.thread.contexts else NO_CONTEXT

    def _current_raw_stream(self, index):
        assert index == INDEX
        return self.thread.stream

    def _binary_for(self, variant, capability):
        assert capability == self.capability
        self.compiled.append(variant)
        self.on_compile()
        return b"%d" % self.compiled.index(variant)

    def _is_green(self, stream):
        if int(stream) == DEFAULT_STREAM:  # each context has its own
            return self.context in (GREEN, OTHER_GPUS_GREEN)
        return int(stream) == GREEN_STREAM

    def _largest_cluster(self, function, stream):
        size = (self.green_limits if self._is_green(stream) else self.limits).cluster_size
        is_allowed = self.function_attributes.get((function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED"))
        return size if is_allowed else min(size, 8)

    @_call(results=0)
    def cuInit(self, flags):
        pass

    @_call()
    def cuDriverGetVersion(self):
        return self.version

    @_call()
    def cuDeviceGet(self, index):
        return cuda.CUdevice(index)

    @_call()
    def cuDeviceGetAttribute(self, which, device):
        assert int(device) == INDEX
        limits = self.limits
        attributes = {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "MULTIPROCESSOR_COUNT": limits.sm_count,
            "MAX_THREADS_PER_MULTIPROCESSOR": limits.threads_per_sm,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": limits.blocks_per_sm,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": limits.shared_per_sm,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": limits.shared_per_block,
            "RESERVED_SHARED_MEMORY_PER_BLOCK": limits.shared_reserved,
            "L2_CACHE_SIZE": limits.l2_bytes,
            "CLOCK_RATE": 1000 * limits.megahertz,
            "MEMORY_CLOCK_RATE": limits.bytes_per_microsecond,
            "GLOBAL_MEMORY_BUS_WIDTH": 4000,
            "COOPERATIVE_LAUNCH": int(limits.cooperative),
            "CLUSTER_LAUNCH": int(limits.cluster_size > 1),
        }
        return (attributes | self.attributes)[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_call()
    def cuDevicePrimaryCtxRetain(self, device):
        return cuda.CUcontext(PRIMARY if int(device) == INDEX else OTHER_GPUS)

    @_call()
    def cuCtxGetCurrent(self):
        return cuda.CUcontext(self.context)

    @_call(needs_context=True)
    def cuCtxGetDevice(self):
        return cuda.CUdevice(0 if self.context in (OTHER_GPUS, OTHER_GPUS_GREEN) else INDEX)

    @_call(results=0)
    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(int(context))

    @_call()
    def cuCtxPopCurrent(self):
        return cuda.CUcontext(self.thread.contexts.pop())

    @_call(needs_context=True)
    def cuStreamGetGreenCtx(self, stream):
        assert self.version >= 12040, "cuda-bindings raises for a function that the driver lacks"
        return cuda.CUgreenCtx(GREEN if self._is_green(stream) else 0)

    @_call()
    def cuGreenCtxGetDevResource(self, green, kind):
        assert (int(green), kind.name) == (GREEN, "CU_DEV_RESOURCE_TYPE_SM")
        resource = cuda.CUdevResource()
        resource.sm.smCount = self.green_limits.sm_count
        return resource

    @_call(needs_context=True)
    def cuModuleLoadData(self, binary):
        assert self.context == PRIMARY, "any other context may be destroyed, with its modules"
        self.modules.append(self.compiled[int(binary)])
        return len(self.modules) - 1

    @_call()
    def cuModuleGetFunction(self, module, name):
        assert name == ENTRY_POINT.encode()
        return module

    @_call(results=0)
    def cuFuncSetAttribute(self, function, which, value):
        self.function_attributes[function, which.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value

    @_call(needs_context=True)
    def cuOccupancyMaxPotentialClusterSize(self, function, config):
        return self._largest_cluster(function, config.hStream)

    @_call(needs_context=True)
    def cuOccupancyMaxActiveClusters(self, function, config):
        size, _, _ = _attributes(config)["CLUSTER_DIMENSION"]
        return int(size <= self._largest_cluster(function, config.hStream))

    @_call(needs_context=True)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        allowed = self.function_attributes.get(
            (function, "MAX_DYNAMIC_SHARED_SIZE_BYTES"), 48 << 10
        )
        return self.blocks_per_sm if threads <= 1024 and shared_bytes <= allowed else 0

    @_call(needs_context=True, results=0)
    def cuLaunchKernelEx(self, config, function, parameters, extra):
        launch = Launch(
            self.modules[function],
            self.context,
            int(config.hStream),
            (config.gridDimX, config.gridDimY, config.gridDimZ),
            (config.blockDimX, config.blockDimY, config.blockDimZ),
            config.sharedMemBytes,
            _attributes(config),
            parameters,
        )
        if status := self.refuses(launch):
            self.refused.append(launch)
            raise DriverError(status)
        self.launches.append(launch)


def _attributes(config):
    found = {}
    for attribute in config.attrs[: config.numAttrs]:
        name, value = attribute.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"), attribute.value
        found[name] = {
            "CLUSTER_DIMENSION": (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z),
            "COOPERATIVE": value.cooperative,
            "PROGRAMMATIC_STREAM_SERIALIZATION": value.programmaticStreamSerializationAllowed,
        }[name]
    return found
