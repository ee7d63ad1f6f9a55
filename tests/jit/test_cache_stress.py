"""Real processes on a cache in trouble. Each must still end with the right kernel."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch

from fused_groupnorm.cli.accuracy import checked_error
from fused_groupnorm.jit import cache, compiler
from fused_groupnorm.norm.launching.variant import SumRowsVariant
from fused_groupnorm.norm.planner.problem import ABSENT, FLOAT

from hardware import HAS_GPU

pwd, resource = pytest.importorskip("pwd"), pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(
    torch.version.cuda is None, reason="a CPU build of PyTorch brings no NVRTC"
)

VARIANT = SumRowsVariant(FLOAT, (FLOAT, ABSENT, ABSENT))
PART_OF_AN_ENTRY = 1000  # bytes

# Its children start with PyTorch imported, and with no CUDA state.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["fused_groupnorm", "pytest"])


@pytest.fixture(scope="module")
def right_binary():
    return compiler.compile_source(VARIANT.source(), VARIANT.library(), "sm_80")[0]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "mes données" / "kernel caché"


@pytest.fixture
def run(folder, right_binary):
    """Runs a process for each trouble, all at once, and gives their exit codes."""

    def run(*troubles, environment=None):
        environment = environment or {"FUSED_GROUPNORM_CACHE_DIR": str(folder)}
        barrier = processes.Barrier(len(troubles))
        children = [
            processes.Process(target=use_cache, args=(environment, trouble, barrier, right_binary))
            for trouble in troubles
        ]
        for child in children:
            child.start()
        for child in children:
            child.join(120)
            child.kill()
        return [child.exitcode for child in children]

    return run


def use_cache(environment, trouble, barrier, right_binary):
    for name in ("FUSED_GROUPNORM_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        os.environ.pop(name, None)
    # NVIDIA's own cache would meet the trouble first.
    os.environ.update(environment, FUSED_GROUPNORM_STRICT="1", CUDA_CACHE_DISABLE="1")
    sys.dont_write_bytecode = True
    compiler.nvrtc_version()
    operands = [torch.randn(shape).cuda() for shape in [(2, 8, 64), 8, 8]] if HAS_GPU else []
    trouble()
    barrier.wait(60)
    assert compiler.binary_for(VARIANT, 80) == right_binary
    if HAS_GPU:
        checked_error(operands[0], 4, *operands[1:])


def no_trouble():
    pass


def no_compiler():
    compiler.compile_source = None


def full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (PART_OF_AN_ENTRY, PART_OF_AN_ENTRY))


def killed_while_writing():
    """The system ends the process in the middle of its write, with no chance to tidy up."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    full_disk()


def bound_by_permissions():
    """Root gives up the capabilities that let it ignore permission bits."""
    if os.geteuid() == 0:
        version_3_and_own_thread = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(version_3_and_own_thread, (ctypes.c_uint32 * 6)()) == 0


def unknown_user():
    pwd.getpwuid = {}.__getitem__
    assert cache.directory() is None


def test_eight_processes_race_on_a_cold_cache(run, folder):
    assert run(*[no_trouble] * 8) == [0] * 8
    assert not list(folder.glob("*draft"))
    assert run(no_compiler) == [0]


def write_and_read(folder, barrier, fill):
    os.environ["FUSED_GROUPNORM_CACHE_DIR"] = folder
    barrier.wait(60)
    for _ in range(40):
        cache.write("key", bytes([fill]) * 200_000)
        entry = cache.read("key")
        assert entry == entry[:1] * 200_000


def test_readers_never_see_half_a_write(folder):
    barrier = processes.Barrier(8)
    children = [
        processes.Process(target=write_and_read, args=(str(folder), barrier, n)) for n in range(8)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0] * 8
    assert [path.name for path in folder.iterdir()] == ["key"]


def test_process_killed_while_writing(run, folder):
    assert run(killed_while_writing) == [-signal.SIGXFSZ]
    (draft,) = folder.iterdir()
    assert draft.stat().st_size == PART_OF_AN_ENTRY
    os.utime(draft, (time.time() - 86400,) * 2)
    assert run(no_trouble) == [0]
    assert not draft.exists()
    assert run(no_compiler) == [0]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b[:500] + bytes([b[500] ^ 1]) + b[501:]],
    ids=["truncated", "corrupt"],
)
def test_damaged_entries_are_replaced(run, folder, damage):
    assert run(no_trouble) == [0]
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    for path, entry in whole.items():
        path.write_bytes(damage(entry))
    assert run(no_trouble) == [0]
    assert {path: path.read_bytes() for path in folder.iterdir()} == whole != {}


def test_full_disk(run, folder):
    assert run(full_disk) == [0]
    assert not list(folder.iterdir())


@pytest.mark.parametrize("exists", [True, False], ids=["folder", "parent"])
def test_read_only(run, folder, exists):
    locked = folder if exists else folder.parent
    locked.mkdir(mode=0o500, parents=True)
    assert run(bound_by_permissions) == [0]
    assert not list(locked.iterdir())


def read_only_and_no_compiler():
    bound_by_permissions()
    no_compiler()


def test_read_only_cache_is_still_read(run, folder):
    assert run(no_trouble) == [0]
    folder.chmod(0o500)
    assert run(read_only_and_no_compiler) == [0]


def test_no_home_folder(run, tmp_path):
    assert run(unknown_user, environment={"TMPDIR": str(tmp_path)}) == [0]
    assert run(no_trouble, environment={"HOME": str(tmp_path / "gone")}) == [0]
    assert not list(tmp_path.iterdir())
