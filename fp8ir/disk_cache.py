"""Bytes that are slow to make, kept on disk: private to the user, bounded in size, and never needed.

An entry is a checksum of its key and content, then the content. Whatever is wrong with one, it counts as missing.
"""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from fp8ir.ir import Fp8irError

DEFAULT_MEGABYTES = 1000
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}\.entry\w*")  # with a suffix while it is being written


def read(key: str) -> bytes | None:
    with suppress(OSError), _path(key).open("rb") as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, content):
                with suppress(OSError):
                    os.utime(file.name)  # what was used last goes last
                return content
    return None


def write(key: str, content: bytes) -> None:
    """An entry appears whole or not at all. If the disk refuses it, it is only made again next time."""
    path, room = _path(key), _limit() - _CHECKSUM_BYTES - len(content)
    if room < 0:
        return
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _shrink(path.parent, room)
        handle, partial = tempfile.mkstemp(prefix=path.name, dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)


def _path(key: str) -> Path:
    folder = os.path.expanduser(os.environ.get("FP8IR_CACHE") or platformdirs.user_cache_dir("fp8ir"))
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.entry")


def _limit() -> int:
    megabytes = os.environ.get("FP8IR_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise Fp8irError(f"FP8IR_CACHE_MB is {megabytes!r}. Give a whole number of megabytes, or 0 to keep nothing.")
    return int(megabytes) * 10**6


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries hold code, so nobody else may have written one. Windows has no such owners and modes."""
    if os.name == "nt":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _shrink(folder: Path, room: int) -> None:
    """Keep the entries used last, as far as they fit in this many bytes. Other files in the folder are left alone."""
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with suppress(OSError):  # another process has removed it
            status = os.stat(folder / name)
            entries.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(folder / name)
