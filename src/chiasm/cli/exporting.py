"""The `export` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import chiasm
from chiasm.cli import printing
from chiasm.cli.arguments import Json, RunPath
from chiasm.config import as_names


def export(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="The .onnx file. A few others are put beside it.")],
    task: Annotated[str | None, Option(help="One of the run's several: classify, vqa or retrieval.")] = None,
    labels: Annotated[
        list[str] | None, Option(help="Make a zero-shot model a classifier of photos, as cat,dog.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a run as ONNX, checked against PyTorch."""
    exported = chiasm.export(run, output, task=task, labels=as_names(labels) if labels else None)
    if json:
        printing.as_json(asdict(exported))
        return
    for path in exported.files:
        print(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)")
    print(f"Its chances differ from PyTorch's by {exported.errors['chances']:.1e} at most.")
