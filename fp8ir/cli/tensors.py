"""A run's tensors: made at random, read from a file, summarized and saved."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from fp8ir.cli.output import show_table
from fp8ir.cli.targets import symbols_of
from fp8ir.frontend.tensors import TORCH_DTYPES, brief
from fp8ir.ir import DType, Fp8irError, TensorType
from fp8ir.ir.size import evaluate
from fp8ir.ir.types import ALIGNED

DEFAULT_SIZE = 16
_INTEGER_RANGES = {DType.i1: (0, 2), DType.i8: (-128, 128), DType.u8: (0, 256)}
_INDEX_RANGE = (0, 8)


def choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    known = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in known:
        raise Fp8irError(f"--device {name}: PyTorch finds no such device. Choose from {', '.join(known)}.")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def example(name: str, declared: TensorType, sizes: Mapping[str, int], device: torch.device) -> torch.Tensor:
    """A random tensor with the type's own strides and alignment. A seed gives the same values on every device."""
    literal = declared.substitute(dict.fromkeys(symbols_of([declared]), DEFAULT_SIZE) | dict(sizes))
    shape, strides = ([evaluate(size, {}) for size in part] for part in (literal.shape, literal.strides))
    offset = literal.layout.align % ALIGNED // literal.dtype.itemsize
    count = offset + (0 if 0 in shape else evaluate(literal.span, {}))
    with torch.device("meta" if device.type == "meta" else "cpu"):
        if not literal.dtype.is_float:
            values = torch.randint(*_INTEGER_RANGES.get(literal.dtype, _INDEX_RANGE), (count,))
        else:
            values = torch.rand(count) + 0.5 if _looks_like_a_scale(name, declared) else torch.randn(count)
    return values.to(TORCH_DTYPES[literal.dtype]).to(device).as_strided(shape, strides, offset)


def _looks_like_a_scale(name: str, declared: TensorType) -> bool:
    is_thin = declared.rank == 0 or 1 in declared.shape[-2:]
    return "scale" in name.lower() or (declared.dtype is DType.f32 and is_thin)


class TensorFile(NamedTuple):
    path: Path
    tensors: dict[str, torch.Tensor]

    @staticmethod
    def read(path: Path, device: torch.device) -> "TensorFile":
        try:
            path.open("rb").close()  # whose errors give their cause
            tensors = safetensors.torch.load_file(path)
        except OSError as error:
            raise Fp8irError(f"{path}: cannot read it: {error.strerror or error}.") from None
        except safetensors.SafetensorError as error:
            raise Fp8irError(f"{path}: {error}. Give a file that safetensors.torch.save_file wrote.") from None
        return TensorFile(path, {name: tensor.to(device, copy=True) for name, tensor in tensors.items()})

    def take(self, name: str) -> torch.Tensor:
        if name not in self.tensors:
            held = ", ".join(sorted(self.tensors)) or "none"
            raise Fp8irError(f"{self.path}: no tensor is named {name!r}; it has {held}. Name each after its parameter.")
        return self.tensors[name]


def summarize(results: Mapping[str, torch.Tensor]) -> None:
    """The least, largest and mean value are of those that are not NaN."""
    rows = [["name", "type", "min", "max", "mean", "NaNs"]]
    for name, tensor in results.items():
        values = tensor.double()
        numbers = values[~values.isnan()]
        figures = [f"{of(numbers).item():.6g}" if len(numbers) else "-" for of in (torch.min, torch.max, torch.mean)]
        rows.append([name, brief(tensor), *figures, str(values.numel() - len(numbers))])
    show_table(rows)


def save(results: Mapping[str, torch.Tensor], path: Path) -> None:
    """The file is whole or as it was, whatever happens."""
    final = path.resolve()
    if final.exists() and not final.is_file():
        raise Fp8irError(f"{path}: this is not a regular file. Give --save a file's name.")
    dense = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in results.items()}
    partial = final.with_name(f".{final.name}.{os.getpid()}")
    try:
        partial.write_bytes(safetensors.torch.save(dense))
        partial.replace(final)
    except OSError as error:
        raise Fp8irError(f"{path}: cannot write it: {error.strerror}.") from None
    except KeyError as error:
        raise Fp8irError(f"{path}: safetensors cannot hold {error}. Cast that result.") from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()
