"""Optional dependencies."""

from __future__ import annotations

import importlib
from types import ModuleType

from apmg_fast.errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'this needs the package {module}; in the apmg-fast checkout, run: pip install ".[{extra}]"'
        ) from error
