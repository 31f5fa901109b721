"""Where a checkpoint's files come from: a folder, or a model on the Hugging Face hub."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub

from fp8ir.models.checkpoints.folder import SETTINGS_FILES, recover
from fp8ir.models.checkpoints.settings import fault


class Source:
    """A folder that holds the settings at once, and other files when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name = os.fspath(name)
        self.folder = Path(name).expanduser()
        self._on_hub = not os.path.isdir(self.folder)
        if not self._on_hub:
            recover(self.folder)
        elif os.path.exists(self.folder):
            raise fault(self.name, "it is a file. Give the folder that holds config.json.")
        elif not isinstance(name, str) or name.startswith((".", "/", "~")):
            raise fault(self.name, "there is no such folder. Check the path.")
        else:
            self.folder = self._download(SETTINGS_FILES, revision)

    def fetch(self, files: Iterable[str]) -> None:
        if self._on_hub:
            self._download(files, revision=self.folder.name)  # The commit that the settings came from.

    def _download(self, files: Iterable[str], revision: str | None) -> Path:
        patterns = [glob.escape(file) for file in files]
        try:
            return Path(huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            cause = str(error).strip().partition("\n")[0]
            way_out = "Check the name, the network and your login."
            raise fault(self.name, f"it is no folder, and the hub did not give it ({cause}). {way_out}") from error
