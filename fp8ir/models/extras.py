"""The packages that only some users install."""

import importlib
from types import ModuleType

from fp8ir.ir import Fp8irError


def require(name: str) -> ModuleType:
    """The module, or an error that says what to install."""
    package = name.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise Fp8irError(f"this needs {package}, which is not installed. Run: pip install 'fp8ir[models]'") from None
    return importlib.import_module(name)
