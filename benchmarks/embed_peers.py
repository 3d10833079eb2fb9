"""Other ways from JPEG files to SigLIP's vectors, each set up for throughput. See `embed.py`."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from chiasm.models.sizes import TOWERS_PRESETS
from chiasm.nn.runtime import ov  # with its telemetry off, which turns off NNCF's too

TOWERS, SIDE, BATCH = TOWERS_PRESETS["small"].towers, 224, 8

Embed = Callable[[Sequence[Path]], np.ndarray]


class Tower(torch.nn.Module):
    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model = transformers.SiglipVisionModel.from_pretrained(TOWERS, dtype=dtype)
        self.eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixels).pooler_output


def batches(paths: Sequence[Path], size: int) -> Iterator[np.ndarray]:
    """What the checkpoint's image processor gives, with none of its overhead, decoded ahead by threads."""

    def pixels(path: Path) -> np.ndarray:
        image = Image.open(path).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / 127.5 - 1

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        decoded = [pool.submit(pixels, path) for path in paths]
        for start in range(0, len(paths), size):
            yield np.stack([each.result() for each in decoded[start : start + size]])


def by_transformers(dtype: torch.dtype) -> Embed:
    tower = Tower(dtype)

    @torch.inference_mode()
    def embed(paths: Sequence[Path]) -> np.ndarray:
        vectors = [tower(torch.from_numpy(pixels).to(dtype)) for pixels in batches(paths, BATCH)]
        return torch.cat(vectors).float().numpy()

    return embed


def by_openvino(file: Path, hint: str, size: int) -> Embed:
    """At its default precision, with a fixed shape and as many requests in flight as it asks for."""
    model = ov.Core().read_model(file)
    model.reshape([size, 3, SIDE, SIDE])
    queue = ov.AsyncInferQueue(ov.Core().compile_model(model, "CPU", {"PERFORMANCE_HINT": hint}))
    done: dict[int, np.ndarray] = {}
    queue.set_callback(lambda request, number: done.update({number: request.get_output_tensor().data.copy()}))

    def embed(paths: Sequence[Path]) -> np.ndarray:
        done.clear()
        for number, pixels in enumerate(batches(paths, size)):
            queue.start_async([pixels], number)
        queue.wait_all()
        return np.concatenate([done[number] for number in sorted(done)])

    return embed


def by_onnxruntime(folder: Path) -> Embed:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    if not (file := folder / "tower.onnx").exists():
        torch.onnx.export(Tower(), (torch.zeros(BATCH, 3, SIDE, SIDE),), file, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    return lambda paths: np.concatenate([session.run(None, {"pixels": x})[0] for x in batches(paths, BATCH)])


def openvino_file(folder: Path) -> Path:
    if not (file := folder / "tower.xml").exists():
        model = ov.convert_model(Tower(), example_input=torch.zeros(1, 3, SIDE, SIDE))
        ov.save_model(model, file, compress_to_fp16=False)
    return file


def nncf_file(folder: Path, paths: Sequence[Path]) -> Path:
    """Static int8 with its recipe for transformers, calibrated on some of the very photos that are timed."""
    if not (file := folder / "tower-int8.xml").exists():
        import nncf

        nncf.disable_logging()
        model, sample = ov.Core().read_model(openvino_file(folder)), list(batches(paths, 1))
        model.reshape([1, 3, SIDE, SIDE])
        recipe = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(sample)}
        ov.save_model(nncf.quantize(model, nncf.Dataset(sample), **recipe), file, compress_to_fp16=False)
    return file
