"""Eye-crop shards from face data sets, and fast training and evaluation of periocular recognition.

Names are imported when first used, so that building and reading shards never loads torch.
"""

import ast
import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ocularshards.errors import needs

# ONNX Runtime reads this when it is imported, and otherwise reports its use to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
# The modules of the public names that need an extra.
_EXTRAS = {
    "demonstration": "train",
    "exporting": "export",
    "loading.loader": "train",
    "models.model": "eval",
    "report.run": "eval",
    "training.prefetch": "train",
    "training.run": "train",
    "training.tuning": "train",
}

if not TYPE_CHECKING:
    # The stub beside this file says where each public name is, for type checkers and for this.
    _IMPORTS = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    _HOMES = {name.name: each.module for each in _IMPORTS if isinstance(each, ast.ImportFrom) for name in each.names}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'ocularshards' has no attribute {name!r}")
        with needs(_EXTRAS.get(_HOMES[name])):
            return getattr(import_module(f"ocularshards.{_HOMES[name]}"), name)
