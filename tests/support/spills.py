"""Compiles a kernel with NVRTC, and reads the assembler's report."""

import inspect
import re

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
