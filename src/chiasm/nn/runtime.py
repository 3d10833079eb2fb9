"""OpenVINO, with its telemetry off: programs compiled, kept on the disk and run."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from blake3 import blake3

from chiasm.files import replacing

# OpenVINO reports each import over the network, unless this package is missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402
import openvino.opset13 as op  # noqa: E402

__all__ = ["compiled", "machine", "op", "ov", "run_each"]

_core = cache(ov.Core)


def machine() -> str:
    """What a compiled program and its accuracy depend on."""
    return f"{ov.get_version()} {_core().get_property('CPU', 'FULL_DEVICE_NAME')}"


def compiled(graph: Callable[[], ov.Model], precision: str, kept_at: Path | None) -> ov.CompiledModel:
    """`precision` is that of all but the int8 products: f32 or bf16."""
    threads = torch.get_num_threads()
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        # Inputs side by side on cores of their own never wait for each other. A lone one gets a share only.
        "NUM_STREAMS": math.gcd(threads, 4),
        "ENABLE_CPU_PINNING": False,
    }
    if kept_at and (content := _read_whole(kept_at)):
        return _core().import_model(content, "CPU", settings)
    program = _core().compile_model(graph(), "CPU", settings)
    if kept_at:
        with suppress(OSError), replacing(kept_at) as partial:  # A cache that is read-only costs only time.
            content = program.export_model().getvalue()
            partial.write_bytes(blake3(content).digest() + content)
    return program


def run_each(program: ov.CompiledModel, inputs: Sequence[tuple[np.ndarray, ...]]) -> np.ndarray:
    """The outputs for each set of inputs, end to end."""
    requests = [program.create_infer_request() for _ in inputs]  # First, as it would wait for those that run.
    for request, each in zip(requests, inputs, strict=True):
        request.start_async(each)
    for request in requests:
        request.wait()
    return np.concatenate([request.get_output_tensor().data for request in requests])


def _read_whole(path: Path) -> bytes | None:
    """OpenVINO would run damaged weights as readily as sound ones."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        digest, content = file.read(blake3.digest_size), file.read()
        return content if blake3(content, max_threads=blake3.AUTO).digest() == digest else None
    return None
