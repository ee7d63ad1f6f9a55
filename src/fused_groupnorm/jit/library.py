"""The device code of one op: its headers, its parameter struct, and the GPUs that it is for."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .errors import KernelError
from .limits import LARGEST_CLUSTER, WARP_SIZE
from .structs import Struct

ENTRY_POINT = "fused_groupnorm"
SHARED_HEADERS = Path(__file__).parent / "headers"
_SHARED_CONSTANTS = {"WARP_SIZE": WARP_SIZE, "LARGEST_CLUSTER": LARGEST_CLUSTER}


@dataclass(frozen=True, eq=False)
class Library:
    folder: Path  # its ``.cuh`` files are included by their path from here
    parameters: Struct  # the one argument of its kernels, in ``generated/parameters.cuh``
    # For ``generated/constants.cuh``, where ``WARP_SIZE`` is ``kWarpSize``.
    constants: Mapping[str, int] = field(default_factory=dict)
    # Set if the code needs one architecture's own instructions: 90 compiles only for sm_90a.
    only_for: int | None = None
    entry_point: str = ENTRY_POINT  # the name of its kernels, as a profiler shows it

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        """The text of the shared, the op's own and the generated headers, by include path."""
        numbers = "".join(
            f"constexpr u32 k{name.title().replace('_', '')} = {value:d};\n"
            for name, value in {**_SHARED_CONSTANTS, **self.constants}.items()
        )
        structs = "".join(struct.source() for struct in self.parameters.with_members())
        return {
            **_read_headers(SHARED_HEADERS),
            **_read_headers(self.folder),
            "generated/constants.cuh": f"#pragma once\n{numbers}",
            "generated/parameters.cuh": f"#pragma once\n{structs}",
        }


class ParameterBuffer(threading.local):
    """Memory to pack parameters into, and the address that a launch takes for it.

    A launch releases the GIL while the driver reads the memory, so each thread has its own.
    """

    def __init__(self, parameters: Struct) -> None:
        memory = ctypes.create_string_buffer(parameters.size)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
        self.memory_and_pointers = memory, ctypes.addressof(self._pointers)


def _read_headers(folder: Path) -> dict[str, str]:
    files = sorted(folder.rglob("*.cuh"))
    if not files:
        raise KernelError(
            f"the kernel sources are missing from {folder}. Reinstall fused-groupnorm"
        )
    return {file.relative_to(folder).as_posix(): file.read_text(encoding="utf-8") for file in files}
