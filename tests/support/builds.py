"""Compiles a kernel with NVRTC, and reads the assembler's report or its machine code."""

import importlib.util
import inspect
import re
import subprocess
from pathlib import Path

import pytest

from fused_groupnorm.jit import compiler

from build_cache import cached


def spilled_bytes(variant, architecture):
    if compiler.target_for(architecture) != f"sm_{architecture}":
        pytest.skip("this NVRTC is older than the architecture")
    library = variant.library()
    target = compiler.target_for(architecture, library.only_for)
    options = "-Xptxas=-v", "--minimal"  # the same code, a little sooner

    def make(folder):
        binary, log = compiler.compile_source(variant.source(), library, target, *options)
        assert binary.startswith(b"\x7fELF")
        (folder / "log").write_text(log)
        return folder / "log"

    sources = {"kernel.cu": variant.source(), **library.headers}
    setting = inspect.getsource(compiler), compiler.nvrtc_version(), architecture, options
    log = cached(sources, setting, make).read_text()
    assert not re.search("warning|Performance Loss", log), log
    return max(int(size) for size in re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log))


def machine_code(variant, architecture, folder):
    """By the disassembler that comes with PyTorch's Triton."""
    if compiler.target_for(architecture) != f"sm_{architecture}":
        pytest.skip("this NVRTC is older than the architecture")
    triton = importlib.util.find_spec("triton")
    program = triton and Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    if not program or not program.exists():
        pytest.skip("no nvdisasm")
    target = compiler.target_for(architecture, variant.library().only_for)
    binary, _ = compiler.compile_source(variant.source(), variant.library(), target)
    (folder / "kernel.cubin").write_bytes(binary)
    return subprocess.check_output([program, "-c", "kernel.cubin"], cwd=folder, text=True)
