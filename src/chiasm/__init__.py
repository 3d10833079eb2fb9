"""Pre-train, fine-tune, evaluate and serve vision-language models from raw photos."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from chiasm.errors import ChiasmError, DataError, RunError, SettingsError

if TYPE_CHECKING:
    from chiasm.checking import check
    from chiasm.converting.verbs import convert
    from chiasm.data.formats import import_dataset
    from chiasm.exporting.verbs import export
    from chiasm.runs.run import Run
    from chiasm.runs.verbs import embed, evaluate, load, predict
    from chiasm.scoring import score
    from chiasm.searching.index import Index
    from chiasm.searching.verbs import index, search
    from chiasm.serving.verbs import serve
    from chiasm.tour import demo
    from chiasm.training.verbs import finetune, pretrain

__version__ = "0.1.0"
__all__ = [
    "ChiasmError",
    "DataError",
    "Index",
    "Run",
    "RunError",
    "SettingsError",
    "check",
    "convert",
    "demo",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "import_dataset",
    "index",
    "load",
    "predict",
    "pretrain",
    "score",
    "search",
    "serve",
]

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# The verbs need torch, which takes seconds to import; `chiasm --help` should not wait for it.
_HOMES = {
    "Index": "searching.index",
    "Run": "runs.run",
    "check": "checking",
    "convert": "converting.verbs",
    "demo": "tour",
    "embed": "runs.verbs",
    "evaluate": "runs.verbs",
    "export": "exporting.verbs",
    "finetune": "training.verbs",
    "import_dataset": "data.formats",
    "index": "searching.verbs",
    "load": "runs.verbs",
    "predict": "runs.verbs",
    "pretrain": "training.verbs",
    "score": "scoring",
    "search": "searching.verbs",
    "serve": "serving.verbs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'chiasm' has no attribute {name!r}")
    return getattr(import_module(f"chiasm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
