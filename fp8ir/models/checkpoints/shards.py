"""A checkpoint's safetensors files, one or many."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fp8ir.models.checkpoints.folder import INDEX, WEIGHTS
from fp8ir.models.checkpoints.settings import Settings, fault
from fp8ir.models.checkpoints.source import Source


class Shards:
    """Every stored tensor by its key. Opening them checks each file's header against its length."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files: dict[str, tuple[Path, Any]] = {}
        listed = self._listing()
        source.fetch(set(listed.values()))
        for name in sorted(set(listed.values())) or [WEIGHTS]:
            for key, found in self._open(name).items():
                if key not in self._files or listed.get(key) == name:
                    self._files[key] = found
        for key, name in listed.items():
            if key not in self._files:
                raise fault(source.folder / name, f"it lacks {key}, which {INDEX} lists. Download it again.")

    def override(self, name: str) -> None:
        """Take one more file, whose tensors replace those of the same keys."""
        self._source.fetch([name])
        self._files.update(self._open(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def is_fp8(self, key: str) -> bool:
        return bool(self._files[key][1].get_slice(key).get_dtype().startswith(("F8_E4", "F8_E5")))

    def view(self, key: str) -> Tensor:
        """The tensor as it lies in its file, which must not change while the view lives."""
        try:
            tensor: Tensor = self._files[key][1].get_tensor(key)
        except (SafetensorError, RuntimeError) as error:
            raise self.fault(key, f"cannot be read ({error}). Download the file again.") from None
        return tensor

    def read(self, key: str, device: torch.device | str = "cpu") -> Tensor:
        return self.view(key).to(device, copy=True)

    def fault(self, key: str, text: str) -> Exception:
        return fault(self._files[key][0] if key in self._files else self._source.folder, f"{key} {text}")

    def _listing(self) -> dict[str, str]:
        """Each key's file, or nothing where one file holds them all."""
        folder = self._source.folder
        if not (folder / INDEX).exists():
            self._source.fetch([WEIGHTS])
            if not (folder / WEIGHTS).exists():
                way_out = "fp8ir reads safetensors only, as other formats can run code. Convert the weights."
                raise fault(self._source.name, f"it has neither {WEIGHTS} nor {INDEX}. {way_out}")
        if (folder / WEIGHTS).exists():
            return {}
        listing = Settings.read(folder / INDEX).child("weight_map")
        for key in listing.values:
            name = listing.get(key, str)
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise listing.refuse(key, "the name of a .safetensors file in the same folder")
        return listing.values

    def _open(self, name: str) -> dict[str, tuple[Path, Any]]:
        path = self._source.folder / name
        try:
            file: Any = safe_open(path, "pt")
        except FileNotFoundError:
            raise fault(path, "the file is missing. Download it again.") from None
        except (SafetensorError, OSError) as error:
            raise fault(path, f"it is not a whole safetensors file ({error}). Download it again.") from None
        return dict.fromkeys(file.keys(), (path, file))


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int, always_index: bool) -> None:
    """Write the tensors, holding one shard of them at a time."""
    written: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _batches(tensors, shard_bytes):
        path = folder / str(len(written))
        written.append((path, list(shard)))
        total += sum(tensor.nbytes for tensor in shard.values())
        write_tensors(shard, path)
        shard.clear()
    listing: dict[str, str] = {}
    for number, (path, keys) in enumerate(written, 1):
        name = WEIGHTS if len(written) == 1 else f"model-{number:05}-of-{len(written):05}.safetensors"
        path.rename(folder / name)
        listing.update(dict.fromkeys(keys, name))
    if always_index or len(written) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": listing}, indent=2))


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors takes only dense tensors that share no memory."""
    for key, tensor in tensors.items():
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)  # safetensors leaves its file to the owner alone, whatever the umask.


def _batches(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if batch and size + tensor.nbytes > limit:
            yield batch
            batch, size = {}, 0
        batch[key] = tensor
        size += tensor.nbytes
    yield batch
