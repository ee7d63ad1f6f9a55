"""Compiles the simulator and kernels for it with g++, through a cache that outlives the run."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import pytest

from build_cache import cached

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wno-unknown-pragmas"]
QUICKLY = ["-O0", "-pipe", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]


def own_sources(*names):
    return {name: (HERE / name).read_text() for name in names}


def build(files, main, *flags):
    """The path of a shared library built from `main`, which like its headers is in `files`."""

    def make(folder):
        if shutil.which("g++") is None:
            pytest.exit(
                "Without a GPU the tests run the kernels in a simulator, which needs g++. "
                "Install it (Debian, Ubuntu: apt-get install g++) and run them again.",
                returncode=1,
            )
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        command = ["g++", *FLAGS, *flags, "-I.", main, "-o", "built.so"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return folder / "built.so"

    return cached(files, (main, FLAGS, flags), make)


@functools.cache
def machine():
    sources = own_sources("machine.cpp", "machine.h", "fiber.h", "hopper.inc")
    path = build(sources, "machine.cpp", "-O2")
    library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    library.simt_run.restype = ctypes.c_char_p
    return library


def kernel(source, headers):
    machine()
    files = {**headers, **own_sources("machine.h", "hopper.cuh"), "kernel.cpp": source}
    files["common/ptx.cuh"] = (HERE / "ptx.cuh").read_text()
    return ctypes.CDLL(str(build(files, "kernel.cpp", *QUICKLY)))
