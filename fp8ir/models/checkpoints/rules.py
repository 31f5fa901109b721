"""What a quantization config says of each layer, in terms common to every format."""

from collections.abc import Sequence
from dataclasses import dataclass

from fp8ir.models.checkpoints.patterns import Matcher
from fp8ir.models.scheme import Scheme


@dataclass(frozen=True)
class Storage:
    scheme: Scheme
    static: bool = False
    """Whether the input's scale is stored."""


@dataclass(frozen=True)
class Rules:
    ignored: Matcher
    groups: Sequence[tuple[Matcher, Storage]]
    """The first that matches holds."""
    extra_file: str | None = None
    """Tensors that replace the checkpoint's own."""

    def storage(self, names: Sequence[str]) -> Storage | None:
        """For a layer that goes by any of these names."""
        if any(map(self.ignored, names)):
            return None
        return next((storage for matches, storage in self.groups if any(map(matches, names))), None)


def everything(_name: str) -> bool:
    return True
