"""The limits of real GPUs, and of a tiny one on which small tensors reach every strategy."""

import torch

from fused_groupnorm.jit.limits import DeviceLimits

HAS_GPU = torch.cuda.is_available() and not torch.version.hip

KB, MB = 2**10, 2**20
TINY = DeviceLimits(4, 256, 4, 32 * KB, 31 * KB, 1 * KB, 128 * KB, 4, True, 1980, 100_000)
# More fits the registers of this one.
SMALL = TINY._replace(
    sm_count=16, threads_per_sm=1024, cluster_size=8, bytes_per_microsecond=400_000
)
GPUS = {
    "T4": DeviceLimits(40, 1024, 16, 64 * KB, 64 * KB, 0, 4 * MB, 1, True, 1590, 320_000),
    "A100": DeviceLimits(108, 2048, 32, 164 * KB, 163 * KB, KB, 40 * MB, 1, True, 1410, 2_039_000),
    "A100 slice": DeviceLimits(
        14, 2048, 32, 164 * KB, 163 * KB, KB, 5 * MB, 1, True, 1410, 255_000
    ),
    "RTX 3090": DeviceLimits(82, 1536, 16, 100 * KB, 99 * KB, KB, 6 * MB, 1, True, 1695, 936_000),
    "RTX 4090": DeviceLimits(
        128, 1536, 24, 100 * KB, 99 * KB, KB, 72 * MB, 1, True, 2520, 1_008_000
    ),
    "H100": DeviceLimits(132, 2048, 32, 228 * KB, 227 * KB, KB, 50 * MB, 16, True, 1980, 3_352_320),
    "B200": DeviceLimits(
        148, 2048, 32, 228 * KB, 227 * KB, KB, 126 * MB, 16, True, 1965, 7_672_000
    ),
    "RTX 5090": DeviceLimits(
        170, 1536, 24, 100 * KB, 99 * KB, KB, 96 * MB, 8, True, 2407, 1_792_000
    ),
}
BY_ARCHITECTURE = {
    75: GPUS["T4"],
    80: GPUS["A100"],
    86: GPUS["RTX 3090"],
    89: GPUS["RTX 4090"],
    90: GPUS["H100"],
    100: GPUS["B200"],
    120: GPUS["RTX 5090"],
}
