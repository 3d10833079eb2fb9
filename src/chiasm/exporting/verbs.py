"""`export`: a run to ONNX files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from chiasm.config import PathLike
from chiasm.console import log
from chiasm.errors import SettingsError
from chiasm.exporting.graph import Graph
from chiasm.exporting.request import Request
from chiasm.runs.run import Run
from chiasm.runs.verbs import load

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


@dataclass(frozen=True)
class Exported:
    output: Path
    files: list[Path]  # `output`, and those that go with it
    errors: dict[str, float]  # the largest difference from PyTorch in each output


def export(
    run: Run | PathLike, output: PathLike, *, task: str | None = None, labels: Sequence[str] | None = None
) -> Exported:
    """Write a run as ONNX, with its weights and tokenizer beside it, once it has answered as PyTorch does.

    `task` chooses one of a run's several. `labels` make a zero-shot model a classifier of photos.
    """
    if lacking := [name for name in _PACKAGES if not find_spec(name)]:
        raise SettingsError(f"Exporting needs the {lacking[0]} package (Chiasm's `export` extra).")
    from chiasm.exporting.files import ExportFiles
    from chiasm.exporting.trial import try_out
    from chiasm.exporting.writing import write

    files = ExportFiles(Path(output).expanduser())
    files.require_free()
    opened = load(run.path if isinstance(run, Run) else run, device="cpu", precision="fp32")
    request = Request.of(opened, task, labels)
    with files.staged() as staged:
        log.info("Tracing the model.")
        write(Graph(request), staged)
        log.info("Checking it in ONNX Runtime.")
        errors = try_out(request, staged)
    return Exported(files.model, [files.model, *files.companions], errors)
