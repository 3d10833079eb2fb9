"""One trace of a run, written as the model and as parts that share its weights."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

from chiasm.errors import RunError, first_line
from chiasm.exporting.files import COMPANIONS, ExportFiles
from chiasm.exporting.graph import Graph
from chiasm.exporting.ports import OUTPUTS
from chiasm.tasks.classify import Classify

OPSET = 20  # The first with GELU.

_EXPORTERS_LOGGERS = ("torch.onnx", "torch.export", "torch.fx", "onnxscript", "onnx_ir")
_OF_REGIONS = ("features", "boxes", "tags")


def write(graph: Graph, files: ExportFiles) -> None:
    # Weights always lie apart: an ONNX file holds 2 GB at most, and the parts can then share them.
    ir.save(_trace(graph), files.model, "protobuf", external_data=files.weights.name)
    if any(name.endswith("_ids") for name in graph.inputs):
        graph.request.run.tokenizer.save_padding(files.tokenizer)
    about = _metadata(graph)
    parts = {files.image: ["image_vectors"], files.text: ["text_vectors"], files.regions: _OF_REGIONS}
    for path, wanted in parts.items():
        if wanted[0] in graph.outputs:
            _write_part(graph, files.model, path, wanted, about)
    answers = [name for name in graph.outputs if name not in _OF_REGIONS]
    _write_part(graph, files.model, files.model, answers, about | {COMPANIONS: files.digests()})


@contextmanager
def silenced(*loggers: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, loggers)}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _trace(graph: Graph) -> ir.Model:
    examples = tuple(port.example() for port in graph.inputs.values())
    axes = tuple(
        {number: axis for number, axis in enumerate(port.axes) if isinstance(axis, str)}
        for port in graph.inputs.values()
    )
    try:
        # A trace that fails prints its whole graph.
        with torch.no_grad(), silenced(*_EXPORTERS_LOGGERS), redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                graph.eval(),
                examples,
                input_names=list(graph.inputs),
                output_names=graph.outputs,
                dynamic_shapes=(axes,),
                opset_version=OPSET,
                verbose=False,
            )
    except Exception as error:  # A layer that does not trace may fail in any way.
        cause = first_line(error.__cause__ or error)
        raise RunError(f"Cannot export {graph.request.run.path}: its layers do not trace. {cause}") from error
    assert program is not None
    _count_rows_in_first_input(graph, program.model)
    return ClearMetadataAndDocStringPass()(program.model).model  # They hold the paths of our source.


def _count_rows_in_first_input(graph: Graph, model: ir.Model) -> None:
    """The exporter reads the batch's size off any input that has it, which the text tower would then need."""
    first, *others = (
        value for value in model.graph.inputs if graph.inputs[str(value.name)].axes[0] == "batch"
    )
    for node, _ in [use for value in others for use in value.uses()]:
        if node.op_type == "Shape" and node.attributes.get_int("end") == 1:
            node.replace_input_with(0, first)


def _write_part(graph: Graph, whole: Path, path: Path, outputs: Sequence[str], about: dict[str, Any]) -> None:
    model = ir.load(whole, "protobuf")
    for value in list(model.graph.outputs):
        value.doc_string = OUTPUTS[str(value.name)]
        if value.name not in outputs:
            model.graph.outputs.remove(value)
    RemoveUnusedNodesPass()(model)
    for value in list(model.graph.inputs):
        value.doc_string = graph.inputs[str(value.name)].meaning
        if not value.uses():
            model.graph.inputs.remove(value)
    if outputs == ["text_vectors"]:  # Alone, the tower has only one text.
        for value in model.graph.inputs:
            value.name = str(value.name).replace("joined", "text")
    meanings = {value.name: value.doc_string for value in (*model.graph.inputs, *model.graph.outputs)}
    for key, content in (about | {"meanings": meanings}).items():
        model.metadata_props[key] = json.dumps(content, ensure_ascii=False)
    ir.save(model, path, "protobuf")


def _metadata(graph: Graph) -> dict[str, Any]:
    run, task = graph.request.run, graph.request.task
    about: dict[str, Any] = {"model": run.config.model, "task": task.name}
    if isinstance(task, Classify):
        about["labels"] = task.labels.names
        if task.labels.several:
            about["thresholds"] = task.thresholds(run.model).sigmoid().tolist()
    if graph.photo_tower:
        about["photo"] = graph.photo_tower.rules.model_dump(include={"fit", "size", "short_side", "resample"})
    if graph.finder:
        config = graph.finder.extractor.config
        about["photo"] = {"fit": "area", "size": config.image_size, "multiple": config.cell, "resample": 3}
        about |= {"tag_names": run.extractor.class_names} if graph.finder.with_tags else {}
    return about
