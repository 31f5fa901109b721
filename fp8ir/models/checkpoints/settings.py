"""A checkpoint's JSON files, read so that every fault names its file and key."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fp8ir.ir.errors import Fp8irError, printable

T = TypeVar("T")

LARGEST_FILE = 256 * 2**20
LONGEST_QUOTE = 80
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def fault(place: object, text: str) -> Fp8irError:
    """The error for a place in a checkpoint. Both parts may quote the checkpoint."""
    return Fp8irError(printable(f"{place}: {text}"))


@dataclass(frozen=True)
class Settings:
    """A JSON object that knows where it stands. A null reads as an absent key."""

    values: dict[str, Any]
    file: Path
    prefix: str = ""

    @classmethod
    def read(cls, file: Path) -> "Settings":
        try:
            if file.stat().st_size > LARGEST_FILE:
                raise fault(file, f"it is over the limit of {LARGEST_FILE >> 20} MiB. Check that it is the right file.")
            values = json.loads(file.read_bytes(), object_hook=_special_float)
        except OSError as error:
            raise fault(file, f"{error.strerror}. Give the folder of a whole Hugging Face checkpoint.") from None
        except (ValueError, RecursionError) as error:
            raise fault(file, f"it is not JSON ({error}). Mend it, or download it again.") from None
        if not isinstance(values, dict):
            raise fault(file, "it holds no JSON object. Mend it, or download it again.")
        return cls(values, file)

    def refuse(self, key: str, wanted: str) -> Fp8irError:
        found = json.dumps(self.values[key]) if key in self.values else "missing"
        quote = found if len(found) <= LONGEST_QUOTE else f"{found[:LONGEST_QUOTE]}..."
        return fault(self.file, f"{self.prefix}{key} is {quote}, but fp8ir reads {wanted}.")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The key's value, which is required unless it has a default."""
        value = self.values[key] if self.has(key) else default
        if not isinstance(value, kind):
            raise self.refuse(key, _KINDS[kind])
        return value

    def choice(self, key: str, choices: Collection[T], default: T | None = None) -> T:
        value = self.values[key] if self.has(key) else default
        for choice in choices:
            if str(choice).lower() == str(value).lower():
                return choice
        raise self.refuse(key, " or ".join(map(json.dumps, choices)))

    def child(self, key: str) -> "Settings":
        return Settings(self.get(key, dict), self.file, f"{self.prefix}{key}.")

    def names(self, key: str) -> list[str]:
        names = self.get(key, list, [])
        if not all(isinstance(name, str) for name in names):
            raise self.refuse(key, "a list of strings")
        return names

    def size(self, key: str, default: int | None = None) -> int:
        size = self.values[key] if self.has(key) else default
        if not _is_size(size):
            raise self.refuse(key, "a positive integer")
        return int(size or 0)

    def block(self, key: str) -> tuple[int, int]:
        match self.values.get(key):
            case [rows, columns] if _is_size(rows) and _is_size(columns):
                return rows, columns
        raise self.refuse(key, "two positive integers")

    def bound(self, key: str, default: float | None = None) -> float | None:
        bound = self.values.get(key, default)
        if bound is not None and not (type(bound) in (int, float) and 0 < bound < 2.0**127):
            raise self.refuse(key, "a positive number")
        return None if bound is None else float(bound)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _special_float(values: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(values["__float__"])) if values.keys() == {"__float__"} else values
