"""Runs a list of checks in one set of real processes, which is slow to start."""

import datetime
import importlib
import multiprocessing
import os
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=90)  # a rank may be compiling kernels
TOTAL_SECONDS = 400
SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "functorch.compile",
    "networkx",
    "pytest",
]

launched = []  # in a rank: the problems that kernels have run during the present check


def run_ranks(size, checks, folder, *, kernels, backend="gloo"):
    """Calls each check with a device on every rank. `kernels` is "gpu", "simulator" or None."""
    # A fork server imports PyTorch once for all, but an import may touch CUDA, which cannot fork.
    processes = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
    names = [(check.__module__, check.__name__) for check in checks]
    ranks = [
        processes.Process(target=_rank, args=(rank, size, names, folder, kernels, backend))
        for rank in range(size)
    ]
    deadline = time.monotonic() + TOTAL_SECONDS
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
    logs = [path.read_text() for path in sorted(folder.glob("rank-*.log"))]
    passed = "".join(f"{name}: passed\n" for _, name in names)
    assert logs == [passed] * size, "\n".join([f"exit codes: {codes}", *dict.fromkeys(logs)])
    assert codes == [0] * size


def _rank(rank, size, names, folder, kernels, backend):
    os.environ["FUSED_GROUPNORM_STRICT"] = "1"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    if kernels != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    warnings.filterwarnings("error", category=FutureWarning, module="fused_groupnorm")
    device = _device(kernels)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
    )
    with open(folder / f"rank-{rank}.log", "w", buffering=1) as log:
        for module, name in names:
            torch.manual_seed(0)
            launched.clear()
            log.write(f"{name}: ")
            log.flush()
            start = time.monotonic()
            try:
                getattr(importlib.import_module(module), name)(device)
                log.write("passed\n")
            except BaseException:  # pytest's own failures are no Exception
                log.write(f"failed\n{traceback.format_exc()}")
            if rank == 0:
                print(f"{name}: {time.monotonic() - start:.1f} s", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def _device(kernels):
    from fused_groupnorm.jit import devices
    from fused_groupnorm.norm.launching import launcher

    run = launcher.Launcher.run

    def recording_run(self, *arguments):
        launched.append(self.plan.problem)
        run(self, *arguments)

    launcher.Launcher.run = recording_run
    if kernels == "gpu":
        torch.cuda.set_device(0)
        return torch.device("cuda", 0)
    if kernels == "simulator":
        from hardware import SMALL, TINY
        from simt import Simulator

        simulator = Simulator(TINY, capacity=SMALL)
        devices.KERNEL_DEVICE_TYPES, devices.open_device = ("cpu",), lambda _: simulator
    return torch.device("cpu")
