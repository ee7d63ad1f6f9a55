"""An op that is not the norm brings its own sources, parameters and architecture to the JIT."""

from typing import NamedTuple

import pytest
import torch

from fused_groupnorm.jit import compiler, devices
from fused_groupnorm.jit.errors import KernelError
from fused_groupnorm.jit.kernel import KernelLaunch
from fused_groupnorm.jit.library import ENTRY_POINT, Library, ParameterBuffer
from fused_groupnorm.jit.structs import U32, WRITTEN, Struct

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build brings no NVRTC")

THREADS = 128  # wgmma needs four whole warps
Start = Struct("Start", value=U32)
Counting = Struct("Counting", start=Start, output=WRITTEN)
HEADER = """
#include "common/ptx.cuh"
#include "generated/parameters.cuh"

template <bool kFences>
FG_DEVICE void count(const Counting& parameters) {
  if constexpr (kFences) asm volatile("wgmma.fence.sync.aligned;");  // only sm_90a has it
  static_cast<u32*>(parameters.output)[threadIdx.x] = parameters.start.value + kStep * threadIdx.x;
}
"""


class Count(NamedTuple):
    sources: Library
    fences: bool

    def library(self):
        return self.sources

    def source(self):
        body = f"count<{self.fences:d}>(parameters);"
        return (
            f'#include "count.cuh"\nFG_KERNEL({ENTRY_POINT}, Counting, {THREADS}, 1) {{ {body} }}\n'
        )


@pytest.fixture
def library_for(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_GROUPNORM_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "count.cuh").write_text(HEADER)
    return lambda only_for: Library(tmp_path, Counting, {"STEP": 3}, only_for)


def test_it_gets_the_shared_headers_and_none_of_the_norms(library_for):
    folders = {name.partition("/")[0] for name in library_for(None).headers}
    assert folders == {"common", "generated", "count.cuh"}


def test_instructions_of_one_architecture_need_its_own_target(library_for):
    assert compiler.binary_for(Count(library_for(90), True), 90).startswith(b"\x7fELF")
    with pytest.raises(KernelError, match="wgmma"):
        compiler.binary_for(Count(library_for(None), True), 90)
    with pytest.raises(KernelError, match="for sm_90a, and the GPU is sm_100"):
        compiler.binary_for(Count(library_for(90), True), 100)


@pytest.mark.gpu
def test_it_runs(library_for):
    output = torch.zeros(THREADS, dtype=torch.int32, device="cuda:0")
    is_hopper = torch.cuda.get_device_capability(0) == (9, 0)
    launch = KernelLaunch(Count(library_for(90 if is_hopper else None), is_hopper), 1, THREADS, 0)
    buffer = ParameterBuffer(Counting)
    memory, pointers = buffer.memory_and_pointers
    memory.raw = Counting(start=Start(value=5), output=output.data_ptr())
    devices.open_device(output.device).bind(launch, "counting")(pointers)
    assert output.tolist() == [5 + 3 * thread for thread in range(THREADS)]
