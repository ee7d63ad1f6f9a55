"""Compiles a variant with NVRTC, which needs no GPU, toolkit or host compiler."""

import functools
import hashlib
import importlib
from typing import Any

from . import cache, versions
from .errors import KernelError
from .kernel import Variant
from .library import Library


@functools.cache
def _nvrtc() -> Any:
    try:
        bindings = importlib.import_module("cuda.bindings")
        versions.check_bindings(bindings.__version__)
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    except (ImportError, AttributeError) as error:
        raise versions.missing_bindings(error) from error
    try:
        _, major, minor = nvrtc.nvrtcVersion()  # loads the library
    except Exception as error:  # cuda-bindings has no one type for a missing library
        cause = str(error).strip().partition("\n")[0]
        raise KernelError(f"NVRTC cannot be loaded ({cause}). {versions.nvrtc_remedy()}") from error
    versions.check_nvrtc((major, minor))
    return nvrtc


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def target_for(capability: int, only_for: int | None = None) -> str:
    """Returns ``sm_XX`` if NVRTC knows this GPU, or else ``compute_XX``, for PTX."""
    _, known = _nvrtc().nvrtcGetSupportedArchs()
    if only_for is not None:
        if capability != only_for:
            raise KernelError(f"this kernel is for sm_{only_for}a, and the GPU is sm_{capability}")
        return f"sm_{capability}a"
    if capability in known:
        return f"sm_{capability}"
    if capability < min(known):
        raise KernelError(
            f"this NVRTC no longer compiles for sm_{capability}. Install a PyTorch built for an "
            "older CUDA version"
        )
    return f"compute_{max(arch for arch in known if arch < capability)}"


def check_driver(driver_version: int, capability: int) -> None:
    """Raises KernelError if a driver of this version could not load what is compiled here."""
    driver = driver_version // 1000, driver_version % 1000 // 10
    versions.check_driver(driver, nvrtc_version(), target_for(capability).startswith("compute_"))


def binary_for(variant: Variant, capability: int) -> bytes:
    """The variant's code for a GPU, from the disk cache if it is there."""
    source, library = variant.source(), variant.library()
    target = target_for(capability, library.only_for)
    identity = (source, library.headers, _options(target), nvrtc_version())
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    binary = cache.read(key)
    if binary is None:
        binary, _ = compile_source(source, library, target)
        cache.write(key, binary)
    return binary


def compile_source(
    source: str, library: Library, target: str, *extra_options: str
) -> tuple[bytes, str]:
    """Returns the cubin or PTX, and the compiler's log."""
    nvrtc = _nvrtc()
    names = [name.encode() for name in library.headers]
    texts = [text.encode() for text in library.headers.values()]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    )
    try:
        options = [option.encode() for option in (*_options(target), *extra_options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise KernelError(
                f"NVRTC failed for {target} ({status.name}):\n{log}\n"
                "Reinstall PyTorch's NVRTC package; if that does not help, report this message"
            )
        return _fetch(program, "CUBIN" if target.startswith("sm_") else "PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(target: str) -> tuple[str, ...]:
    return f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space"


def _fetch(program: Any, product: str) -> bytes:
    (size,) = _checked(getattr(_nvrtc(), f"nvrtcGet{product}Size")(program))
    buffer = bytearray(size)
    _checked(getattr(_nvrtc(), f"nvrtcGet{product}")(program, buffer))
    return bytes(buffer)


def _checked(reply: tuple[Any, ...]) -> tuple[Any, ...]:
    if reply[0]:
        raise KernelError(f"NVRTC failed ({reply[0].name}). Reinstall PyTorch's NVRTC package")
    return reply[1:]
