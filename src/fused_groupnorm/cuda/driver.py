"""An NVIDIA GPU, through the CUDA driver."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver

from . import compiler
from .device import KernelLaunch, Start
from .errors import KernelError
from .geometry import Plan
from .problem import DeviceLimits
from .variant import ENTRY_POINT, Variant

_OLDEST_CAPABILITY = 75
_PORTABLE_CLUSTER = 8
_LARGEST_CLUSTER = 16
_STREAMS_REMEMBERED = 64


class Gpu:
    def __init__(self, index: int) -> None:
        self._index = index
        _checked(driver.cuInit(0))
        self._device = _checked(driver.cuDeviceGet(index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(self._device))
        self._functions: dict[Variant, Any] = {}
        self._loading = threading.Lock()

        attribute = self._attribute
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        self.capability += attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < _OLDEST_CAPABILITY:
            raise KernelError(
                f"this GPU is sm_{self.capability}. Use sm_{_OLDEST_CAPABILITY} or newer"
            )
        compiler.check_driver(_checked(driver.cuDriverGetVersion()), self.capability)
        has_clusters = self.capability >= 90 and attribute("CLUSTER_LAUNCH")
        self.limits = DeviceLimits(
            sm_count=attribute("MULTIPROCESSOR_COUNT"),
            threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks_per_sm=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            shared_per_sm=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            shared_reserved=attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            cluster_size=_LARGEST_CLUSTER if has_clusters else 1,
            cooperative=bool(attribute("COOPERATIVE_LAUNCH")),
        )

    def can_run(self, launch: KernelLaunch) -> bool:
        function = self._function(launch.variant)
        with self._current():
            if launch.cluster_size > 1:
                if launch.cluster_size > _PORTABLE_CLUSTER and _set_attribute(
                    function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1
                ):
                    return False
                config = self._config(launch, 0)
                status, clusters = driver.cuOccupancyMaxActiveClusters(function, config)
                return not status and clusters > 0
            per_sm: int = _checked(
                driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    function, launch.threads, launch.shared_bytes
                )
            )
        return per_sm * self.limits.sm_count >= (launch.blocks if launch.cooperative else 1)

    def bind(self, launch: KernelLaunch, plan: Plan) -> Start:
        function = self._function(launch.variant)
        index, context = self._index, int(self._context)
        current_stream = torch._C._cuda_getCurrentRawStream
        current_context, launch_kernel = driver.cuCtxGetCurrent, driver.cuLaunchKernelEx
        configs: dict[int, Any] = {}  # never changed once made, so threads may share them

        def start(parameters: int) -> None:
            stream = current_stream(index)
            config = configs.get(stream)
            if config is None:
                if len(configs) >= _STREAMS_REMEMBERED:
                    configs.clear()
                config = configs[stream] = self._config(launch, stream)
            # A new thread has no context, and another GPU's may be current.
            if int(current_context()[1] or 0) == context:
                (status,) = launch_kernel(config, function, parameters, 0)
            else:
                with self._current():
                    (status,) = launch_kernel(config, function, parameters, 0)
            if status:
                raise RuntimeError(f"fused_groupnorm: the launch failed ({status.name}): {plan}")

        return start

    def _function(self, variant: Variant) -> Any:
        if variant not in self._functions:
            binary = compiler.binary_for(variant, self.capability)  # other threads need not wait
            with self._loading, self._current():
                if variant not in self._functions:
                    self._functions[variant] = self._load(binary)
        return self._functions[variant]

    def _load(self, binary: bytes) -> Any:
        module = _checked(driver.cuModuleLoadData(binary))
        function = _checked(driver.cuModuleGetFunction(module, ENTRY_POINT.encode()))
        shared = self.limits.shared_per_block
        _checked((_set_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", shared),))
        return function

    def _config(self, launch: KernelLaunch, stream: int) -> Any:
        attributes = []

        def value_of(name: str) -> Any:
            attributes.append(driver.CUlaunchAttribute())
            attributes[-1].id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attributes[-1].value

        if launch.cluster_size > 1:
            cluster = value_of("CLUSTER_DIMENSION").clusterDim
            cluster.x, cluster.y, cluster.z = launch.cluster_size, 1, 1
        if launch.cooperative:
            value_of("COOPERATIVE").cooperative = 1
        if launch.dependent and self.capability >= 90:
            value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1

        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = driver.CUstream(stream)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(driver.cuDeviceGetAttribute(which, self._device)))


def _set_attribute(function: Any, name: str, value: int) -> Any:
    which = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return driver.cuFuncSetAttribute(function, which, value)[0]


def _checked(reply: tuple[Any, ...]) -> Any:
    """The last value of a driver call's reply, whose first is its status."""
    if reply[0]:
        raise KernelError(
            f"the CUDA driver answered {reply[0].name}. Check that the GPU has free memory, and "
            "that the driver is as new as PyTorch's CUDA version"
        )
    return reply[-1]
