"""Normalises a video whose frames are split across ranks, and checks it against the whole.

    torchrun --standalone --nproc-per-node 2 examples/sharded_frames.py

It uses NCCL if each rank has a GPU, and otherwise gloo on the CPU.
"""

import datetime
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fused_groupnorm import GroupNormSiLU


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo", timeout=datetime.timedelta(minutes=2))

    def own_frames(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.tensor_split(dist.get_world_size(), dim=2)[dist.get_rank()]

    torch.manual_seed(0)  # every rank makes the whole video, only so that it can check its part
    video = torch.randn(1, 64, 17, 16, 16) + torch.arange(17).view(17, 1, 1)  # it grows brighter

    norm = GroupNormSiLU(32, 64, device=device, process_group=dist.group.WORLD)
    output = norm(own_frames(video).to(device))
    output.square().sum().backward()
    for parameter in norm.parameters():
        dist.all_reduce(parameter.grad)  # each rank has the part that its frames contribute

    stock = nn.GroupNorm(32, 64, dtype=torch.float64)
    exact = F.silu(stock(video.double()))
    exact.square().sum().backward()
    assert output.cpu().double().allclose(own_frames(exact), atol=1e-5)
    assert norm.weight.grad.cpu().double().allclose(stock.weight.grad)
    print(f"rank {dist.get_rank()}: {output.shape[2]} frames match the unsplit result")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
