"""The cases of the sweep: shapes of real models, random ones, and relatives to compare them to."""

import math
import random
from dataclasses import dataclass

from .cases import Case, layouts_of, model_shapes, scorecard

LARGE_BYTES = 4e6  # below this, the latency of a launch matters more than the bytes

_RANDOM_BYTES = 64e3, 256e6  # from all latency to several times any L2
_GROWN_BYTES = 20e6, 40e6  # of the cases that are also timed ten times as large
_ALIGNED_ELEMENTS = 8  # 16 bytes of the narrowest dtype
_CHANNELS = (16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 960, 1280, 1920, 2560)

Pair = tuple[Case, Case]


@dataclass(frozen=True)
class Sweep:
    count: int
    seed: int
    cases: list[Case]  # including both cases of each pair below
    odd_and_aligned: list[Pair]
    tenfold_and_base: list[Pair]


def draw_sweep(count: int, seed: int) -> Sweep:
    rng = random.Random(seed)
    drawn = [_random_case(rng) for _ in range(count)]
    models = [
        _case(shape, groups, "bfloat16", layout)
        for shape, groups in model_shapes()
        for layout in layouts_of(shape)
    ]
    known = [_reshaped(case, case.shape) for case in scorecard()]
    neighbours = [(_odd_neighbour(case), case) for case in known if _is_aligned(case)]
    neighbours += [
        (case, _aligned_neighbour(case))
        for case in known + drawn
        # Rounding a short row, or a tensor that is all latency, would make it another problem.
        if _spatial(case) % 2 and case.shape[-1] > 6 * _ALIGNED_ELEMENTS
        if case.bytes > LARGE_BYTES
    ]
    growths = [
        (_tenfold(case, dimension), case)
        for case in known + drawn
        if _GROWN_BYTES[0] <= case.bytes <= _GROWN_BYTES[1]
        for dimension in (0, 2)
    ]
    paired = [case for pair in neighbours + growths for case in pair]
    cases = sorted(dict.fromkeys(models + drawn + paired), key=lambda case: case.bytes)
    return Sweep(count, seed, cases, neighbours, growths)


def _random_case(rng: random.Random) -> Case:
    def log_uniform(least: float, most: float) -> float:
        return math.exp(rng.uniform(math.log(least), math.log(most)))

    batch = rng.choice([1, 2, 2 ** rng.randint(2, 9), round(log_uniform(1, 512))])
    channels = rng.choice(_CHANNELS) if rng.random() < 0.85 else rng.randint(3, 1024)
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    groups = rng.choice([1, channels, *rng.choices(divisors, k=2), *[math.gcd(channels, 32)] * 4])
    dtype = rng.choice(["float16", "bfloat16", "float32"])
    while True:
        dimensions = rng.choice([1, 2, 2, 2, 3])
        side = (log_uniform(*_RANDOM_BYTES) / (2 * batch * channels)) ** (1 / dimensions)
        multiple = rng.choice([1, 1, _ALIGNED_ELEMENTS])
        sizes = [round(side * log_uniform(0.5, 2) / multiple) * multiple for _ in range(dimensions)]
        shape = (batch, channels, *sizes)
        case = _case(shape, groups, dtype, rng.choice(layouts_of(shape)))
        if min(sizes) > 1 and _RANDOM_BYTES[0] <= case.bytes <= _RANDOM_BYTES[1]:
            return case


def _odd_neighbour(case: Case) -> Case:
    """Returns the case with odd spatial sizes: even ones go down and up by 1 in turn."""
    sizes = [n if n % 2 else n - (-1) ** index for index, n in enumerate(case.shape[2:])]
    return _reshaped(case, (*case.shape[:2], *sizes))


def _aligned_neighbour(case: Case) -> Case:
    last = round(case.shape[-1] / _ALIGNED_ELEMENTS) * _ALIGNED_ELEMENTS
    return _reshaped(case, (*case.shape[:-1], last))


def _tenfold(case: Case, dimension: int) -> Case:
    shape = list(case.shape)
    shape[dimension] *= 10
    return _reshaped(case, tuple(shape))


def _is_aligned(case: Case) -> bool:
    return _spatial(case) % _ALIGNED_ELEMENTS == 0


def _spatial(case: Case) -> int:
    return math.prod(case.shape[2:])


def _reshaped(case: Case, shape: tuple[int, ...]) -> Case:
    return _case(shape, case.groups, case.dtype, case.layout)


def _case(shape: tuple[int, ...], groups: int, dtype: str, layout: str) -> Case:
    return Case(f"{'x'.join(map(str, shape))} g{groups} {dtype}", shape, groups, dtype, layout)
