"""FP8 checkpoints of Hugging Face models. transformers is imported at the first call."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8ir.models.extras import require


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    fast_accum: bool | None = None,
    revision: str | None = None,
) -> Any:
    """The transformers model of an FP8 checkpoint, with its codes and scales as they are stored.

    `dtype` is that of everything but the FP8 weights. It and `fast_accum` are the checkpoint's unless given.
    """
    require("transformers")
    from fp8ir.models.checkpoints.load import load

    return load(name_or_folder, device, dtype, fast_accum, revision)


def save_model(model: nn.Module, folder: str | os.PathLike[str], *, max_shard_bytes: int = 5 * 10**9) -> None:
    """Write a converted or loaded model as compressed-tensors. If that fails, the folder stays as it was."""
    require("transformers")
    from fp8ir.models.checkpoints.save import save

    save(model, Path(folder).expanduser(), max_shard_bytes)
