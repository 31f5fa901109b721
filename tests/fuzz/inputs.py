"""A random program's arguments. Each is made again from its description, so a printed program reproduces a fault."""

import math
from typing import NamedTuple

import torch

F64, F32, BF16, F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOATS = (F32, BF16, F16, F32, BF16, F64)
CODES = (E4M3, E5M2, E4M3, E4M3, E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.bool)
LAYOUTS = ("dense", "dense", "dense", "dense", "transposed", "pitched", "misaligned", "stepped", "repeated")
SPECIAL = (0.0, -0.0, math.nan, math.inf, -math.inf, 1e-40, 2**-10, 6e-8, 0.5, 448, -464, 465, 61440, 65520, -3e38)


def _special(shape, rng):
    edges = torch.tensor(SPECIAL, dtype=F64)[torch.randint(len(SPECIAL), shape, generator=rng)]
    share = min(0.3, 2 / max(1, *shape[-1:], 1))  # or every row's reduction would be NaN
    return torch.where(torch.rand(shape, generator=rng) < share, edges, VALUES["normal"](shape, rng))


VALUES = {
    "small": lambda shape, rng: torch.randint(-3, 4, shape, generator=rng),
    "normal": lambda shape, rng: torch.randn(shape, generator=rng, dtype=F64) * 3,
    "wide": lambda shape, rng: VALUES["normal"](shape, rng) * 2.0 ** torch.randint(-18, 12, shape, generator=rng),
    "special": _special,
    "powers": lambda shape, rng: 2.0 ** torch.randint(-2, 2, shape, generator=rng),
    "positive": lambda shape, rng: torch.rand(shape, generator=rng) + 0.25,
    "bits": lambda shape, rng: (
        torch.randint(-(2**63), 2**63 - 1, shape, generator=rng) >> torch.randint(64, shape, generator=rng)
    ),
    "ends": lambda shape, rng: (1.6 ** torch.randint(11, shape, generator=rng) - 3).long().cumsum(-1),
}


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: str
    layout: str
    seed: int

    def make(self, device):
        def filled(*shape):
            return VALUES[self.values](shape, torch.Generator().manual_seed(self.seed)).to(self.dtype).to(device)

        match self.layout, self.shape:
            case "transposed", (*batch, rows, columns):
                return filled(*batch, columns, rows).mT
            case "pitched", (*rows, columns):
                return filled(*rows, columns + 16)[..., :columns]
            case "misaligned", shape:
                return filled(math.prod(shape) + 1)[1:].view(shape)
            case "stepped", (*rows, columns):
                return filled(*rows, 2 * columns)[..., ::2]
            case "repeated", (_, *rest):
                return filled(1, *rest).expand(self.shape)
        return filled(*self.shape)
