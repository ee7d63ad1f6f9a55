"""Implements ``kernel.Device`` for an NVIDIA GPU, through the CUDA driver API."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver

from .. import compat
from . import compiler
from .errors import KernelError, LaunchRefusedError
from .kernel import KernelLaunch, Start, Variant
from .library import ENTRY_POINT, SHARED_HEADERS, Library
from .limits import LARGEST_CLUSTER, WARP_SIZE, DeviceLimits
from .structs import U32, Struct

_OLDEST_CAPABILITY = 75
_PORTABLE_CLUSTER = 8
_LAUNCHES_REMEMBERED = 4096
_FIRST_DRIVER_WITH_GREEN_CONTEXTS = 12040
# Defaults for a GPU that reports no clock or bandwidth, as one that shares the CPU's memory may.
_USUAL_MEGAHERTZ, _SLOW_BYTES_PER_MICROSECOND = 1500, 200_000

Stream = tuple[int, int]  # context and stream handles, since each context has a default stream


_NO_LIBRARY = Library(SHARED_HEADERS, Struct("Parameters", unused=U32))


@dataclass(frozen=True)
class EmptyVariant:
    """A kernel that is never launched. The driver needs one to report the largest cluster size."""

    def library(self) -> Library:
        return _NO_LIBRARY

    def source(self) -> str:
        return f'extern "C" __global__ void {ENTRY_POINT}() {{}}\n'


class Gpu:
    def __init__(self, index: int) -> None:
        self._index = index
        _checked(driver.cuInit(0))
        self._device = _checked(driver.cuDeviceGet(index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(self._device))
        # Keys hold the variant's class, since named tuples of two classes can be equal.
        self._functions: dict[tuple[type, Variant], Any] = {}
        self._loading = threading.Lock()
        self._bound: dict[tuple[type, KernelLaunch, Stream], tuple[Any, Any, Any]] = {}
        self._refusals: dict[Stream, dict[str, Any]] = {}  # limits lowered by a refused launch

        attribute = self._attribute
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        self.capability += attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < _OLDEST_CAPABILITY:
            raise KernelError(
                f"this GPU is sm_{self.capability}. Use sm_{_OLDEST_CAPABILITY} or newer"
            )
        self._driver_version = _checked(driver.cuDriverGetVersion())
        compiler.check_driver(self._driver_version, self.capability)
        # Memory moves its bus's bits twice in each cycle. Clocks are in kHz.
        bandwidth = (
            2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8000
        )
        self.limits = DeviceLimits(
            sm_count=attribute("MULTIPROCESSOR_COUNT"),
            threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks_per_sm=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            shared_per_sm=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            shared_reserved=attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            cluster_size=1,
            cooperative=bool(attribute("COOPERATIVE_LAUNCH")),
            megahertz=attribute("CLOCK_RATE") // 1000 or _USUAL_MEGAHERTZ,
            bytes_per_microsecond=bandwidth or _SLOW_BYTES_PER_MICROSECOND,
        )
        if self.capability >= 90 and attribute("CLUSTER_LAUNCH"):
            self.limits = self.limits._replace(cluster_size=self._largest_cluster(self._context, 0))

    def current_stream(self) -> Stream:
        return int(driver.cuCtxGetCurrent()[1] or 0), compat.current_raw_stream(self._index)

    def stream_limits(self) -> DeviceLimits:
        limits, (context, stream) = self.limits, self._launch_stream()
        if int(context) == (current := self.current_stream())[0]:
            green = self._green_context(stream)
        else:
            with _current(context):
                green = self._green_context(stream)
        if green is not None:
            kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            sm_count = _checked(driver.cuGreenCtxGetDevResource(green, kind)).sm.smCount
            limits = limits._replace(sm_count=sm_count)
            if limits.cluster_size > 1:
                limits = limits._replace(cluster_size=self._largest_cluster(context, stream))
        return limits._replace(**self._refusals[current]) if current in self._refusals else limits

    def can_run(self, launch: KernelLaunch) -> bool:
        """Whether the launch fits the current stream. One that is already bound needs no query."""
        key = type(launch.variant), launch, self.current_stream()
        return key in self._bound or self._fits(launch)

    def bind(self, launch: KernelLaunch, purpose: object) -> Start:
        current = self.current_stream()
        bound = self._bound.get((type(launch.variant), launch, current))
        function, context, config = bound or self._configure(launch, current)
        is_current, launch_kernel = int(context) == current[0], driver.cuLaunchKernelEx

        def start(parameters: int) -> None:
            if is_current:
                (status,) = launch_kernel(config, function, parameters, 0)
            else:
                with _current(context):
                    (status,) = launch_kernel(config, function, parameters, 0)
            if status:
                raise self._failure(status.name, launch, purpose)

        return start

    def _configure(self, launch: KernelLaunch, current: Stream) -> tuple[Any, Any, Any]:
        function, (context, stream) = self._function(launch.variant), self._launch_stream()
        if len(self._bound) >= _LAUNCHES_REMEMBERED:
            self._bound.clear()
        bound = function, context, self._config(launch, stream)
        self._bound[type(launch.variant), launch, current] = bound
        return bound

    def _fits(self, launch: KernelLaunch) -> bool:
        function, (context, stream) = self._function(launch.variant), self._launch_stream()
        with _current(context):
            if launch.cluster_size > 1:
                if launch.cluster_size > _PORTABLE_CLUSTER and _allow_large_clusters(function):
                    return False
                config = self._config(launch, stream)
                status, clusters = driver.cuOccupancyMaxActiveClusters(function, config)
                return not status and clusters > 0
            per_sm: int = _checked(
                driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    function, launch.threads, launch.shared_bytes
                )
            )
        if launch.cooperative:
            return per_sm * self.stream_limits().sm_count >= launch.blocks
        return per_sm > 0

    def _failure(self, status: str, launch: KernelLaunch, purpose: object) -> RuntimeError:
        """Returns the error to raise. A refused launch also lowers this stream's limits."""
        change: dict[str, Any]
        if status == "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE" and launch.cooperative:
            change = {"cooperative": False}
        elif status == "CUDA_ERROR_INVALID_CLUSTER_SIZE" and launch.cluster_size > 1:
            change = {
                "cluster_size": min(launch.cluster_size // 2, self.stream_limits().cluster_size)
            }
        else:
            return RuntimeError(f"fused_groupnorm: the launch failed ({status}): {purpose}")
        self._refusals.setdefault(self.current_stream(), {}).update(change)
        return LaunchRefusedError(status)

    def _launch_stream(self) -> tuple[Any, int]:
        """The context to launch in, and the current stream.

        A new thread has no context, and another GPU's may be current. But a green context of this
        GPU must stay current, or the launch would go to the wrong default stream.
        """
        context, stream = self.current_stream()
        is_green = (
            context not in (0, int(self._context))
            and int(_checked(driver.cuCtxGetDevice())) == int(self._device)
            and self._green_context(0) is not None
        )
        return driver.CUcontext(context) if is_green else self._context, stream

    def _green_context(self, stream: int) -> Any:
        """Returns the stream's green context, or None if the stream has the whole GPU."""
        if self._driver_version < _FIRST_DRIVER_WITH_GREEN_CONTEXTS:
            return None
        status, green = driver.cuStreamGetGreenCtx(driver.CUstream(stream))
        return None if status or not int(green) else green

    def _largest_cluster(self, context: Any, stream: int) -> int:
        launch = KernelLaunch(EmptyVariant(), LARGEST_CLUSTER, WARP_SIZE, 0)
        function, config = self._function(launch.variant), self._config(launch, stream)
        with _current(context):
            _allow_large_clusters(function)
            status, size = driver.cuOccupancyMaxPotentialClusterSize(function, config)
        return 1 if status else max(min(size, LARGEST_CLUSTER), 1)

    def _function(self, variant: Variant) -> Any:
        key = type(variant), variant
        if key not in self._functions:
            binary = compiler.binary_for(variant, self.capability)  # other threads need not wait
            with self._loading, _current(self._context):
                if key not in self._functions:
                    self._functions[key] = self._load(binary, variant.library().entry_point)
        return self._functions[key]

    def _load(self, binary: bytes, name: str) -> Any:
        module = _checked(driver.cuModuleLoadData(binary))
        function = _checked(driver.cuModuleGetFunction(module, name.encode()))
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

    def _attribute(self, name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(driver.cuDeviceGetAttribute(which, self._device)))


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _allow_large_clusters(function: Any) -> Any:
    """Allows clusters of over 8 blocks. Returns the driver's status, which is 0 on success."""
    return _set_attribute(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)


def _set_attribute(function: Any, name: str, value: int) -> Any:
    which = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return driver.cuFuncSetAttribute(function, which, value)[0]


def _checked(reply: tuple[Any, ...]) -> Any:
    """Returns the last value of a driver call's reply. Raises KernelError if the call failed."""
    if reply[0]:
        raise KernelError(
            f"the CUDA driver answered {reply[0].name}. Check that the GPU has free memory, and "
            "that the driver is as new as PyTorch's CUDA version"
        )
    return reply[-1]
