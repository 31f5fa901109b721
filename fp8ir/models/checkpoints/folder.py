"""A checkpoint's folder: its files' names, and how a save replaces them all or none.

A save is written whole into a work folder first. Then the earlier files move out, config.json first, and the new ones
move in, config.json last, so that no reader takes a mixture for a model. Until that last move, it can be undone.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
CONV1D_WEIGHTS = "fp8ir-conv1d.safetensors"
SETTINGS_FILES = (CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, INDEX)

_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")
_WORK, _LOCK = ".fp8ir-save", ".fp8ir-lock"
_NEW, _SOME_EARLIER, _ALL_EARLIER = "new", "some-earlier", "all-earlier"


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to write into. Its files replace the checkpoint in `folder` if the block ends well."""
    folder.mkdir(parents=True, exist_ok=True)
    work = folder / _WORK
    with FileLock(folder / _LOCK):
        _settle(folder)
        try:
            (work / _NEW).mkdir(parents=True)
            yield work / _NEW
            for file in (work / _NEW).iterdir():
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            (work / _SOME_EARLIER).mkdir()
            _move(_model_files(folder)[::-1], work / _SOME_EARLIER)
            os.replace(work / _SOME_EARLIER, work / _ALL_EARLIER)
            _move(_model_files(work / _NEW), folder)
        finally:
            _settle(folder)


def recover(folder: Path) -> None:
    """Put the earlier checkpoint back if a save was killed while it moved files."""
    if (folder / _WORK).exists() and not (folder / CONFIG).exists():
        with FileLock(folder / _LOCK):
            _settle(folder)


def _settle(folder: Path) -> None:
    """Undo a save that stopped short of its last move, and clear its work away. This too may be cut off anywhere."""
    work = folder / _WORK
    if (work / _ALL_EARLIER).exists() and not (folder / CONFIG).exists():
        for file in _model_files(folder):
            file.unlink()
        os.replace(work / _ALL_EARLIER, work / _SOME_EARLIER)
    if (work / _SOME_EARLIER).exists():
        _move(_model_files(work / _SOME_EARLIER), folder)
    if work.exists():
        shutil.rmtree(work)


def _model_files(folder: Path) -> list[Path]:
    """With config.json last."""
    names = {*SETTINGS_FILES, WEIGHTS, CONV1D_WEIGHTS}
    files = [file for file in folder.iterdir() if file.name in names or _SHARD.fullmatch(file.name)]
    return sorted(files, key=lambda file: (file.name == CONFIG, file.name))


def _move(files: list[Path], folder: Path) -> None:
    for file in files:
        os.replace(file, folder / file.name)
