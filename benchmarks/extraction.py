"""Extraction with the default towers beside transformers, from files and strings to vectors.

    python benchmarks/extraction.py rows.jsonl

The sides take turns on the same fresh rows, with the same allocator settings. Ours also hashes each
photo, and writes its patches and every vector to the cache. The peer runs in bf16 where that is native, at
two batch sizes, with a thread decoding ahead, and its better one counts. Loading is left out on both sides.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image

from chiasm.config import HardwareSettings, TableSettings
from chiasm.data.columns import Needs
from chiasm.data.rows import distinct_pictures, read_rows
from chiasm.encoders.patches import Checkpoint
from chiasm.encoders.store import Store
from chiasm.models.sizes import TOWERS_PRESETS
from chiasm.nn.hardware import Hardware, choose_hardware

TOWERS = TOWERS_PRESETS["small"].towers


class Ours:
    def __init__(self, hardware: Hardware) -> None:
        checkpoint = Checkpoint(TOWERS, unfrozen=0)
        self.store, self.tokenizer = Store(checkpoint.extractor(hardware)), checkpoint.tokenizer

    def photos(self, paths: list[Path]) -> None:
        self.store.fill(
            read_rows([{"image": path} for path in paths], Needs(("image",)), TableSettings()).all
        )

    def texts(self, texts: list[str]) -> None:
        self.store.fill_texts(self.tokenizer.encode(texts))


class Peer:
    def __init__(self, hardware: Hardware) -> None:
        self.device, self.dtype = hardware.device, hardware.dtype
        self.model = transformers.AutoModel.from_pretrained(TOWERS, dtype=self.dtype).to(self.device)
        self.processor = transformers.AutoProcessor.from_pretrained(TOWERS)

    @torch.inference_mode()
    def photos(self, size: int, paths: list[Path]) -> None:
        def prepare(start: int) -> torch.Tensor:
            images = [Image.open(path).convert("RGB") for path in paths[start : start + size]]
            return self.processor(images=images, return_tensors="pt").pixel_values

        with ThreadPoolExecutor(1) as pool:
            for pixels in pool.map(prepare, range(0, len(paths), size)):
                self.model.get_image_features(pixels.to(self.device, self.dtype)).pooler_output.cpu()

    @torch.inference_mode()
    def texts(self, size: int, texts: list[str]) -> None:
        framing = {"padding": "max_length", "max_length": 64, "truncation": True, "return_tensors": "pt"}
        for start in range(0, len(texts), size):
            words = self.processor(text=[text.lower() for text in texts[start : start + size]], **framing)
            self.model.get_text_features(words.input_ids.to(self.device)).pooler_output.cpu()


def race(sides: dict[str, Callable[[list], None]], inputs: list, each: int, rounds: int) -> dict[str, float]:
    """Inputs a second. The first round warms up."""
    seconds: Counter[str] = Counter()
    for number in range(rounds + 1):
        some = inputs[number * each : (number + 1) * each]
        if len(some) < each:
            raise SystemExit(f"The table needs {(rounds + 1) * each} distinct photos or texts.")
        for name, work in sides.items():
            began = time.perf_counter()
            work(some)
            seconds[name] += (time.perf_counter() - began) * bool(number)
    rates = {name: rounds * each / total for name, total in seconds.items()}
    return rates | {"ratio": rates["chiasm"] / max(rate for name, rate in rates.items() if name != "chiasm")}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data")
    options.add_argument("--device", default="auto")
    options.add_argument("--rounds", type=int, default=4)
    args = options.parse_args()
    hardware = choose_hardware(HardwareSettings(device=args.device))
    scale = 1 if hardware.device.type == "cpu" else 8
    rows = read_rows(args.data, Needs(("image", "text")), TableSettings()).all
    inputs = {
        "photos": ([picture.source for picture in distinct_pictures(rows)], 64 * scale),
        "texts": (list({row.example.text.lower(): None for row in rows}), 256 * scale),
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CHIASM_CACHE"] = cache
        ours, peer, figures = Ours(hardware), Peer(hardware), {}
        for kind, (items, each) in inputs.items():
            sizes = (each // 8, each // 2)
            peers = {f"transformers_{size}": partial(getattr(peer, kind), size) for size in sizes}
            figures[kind] = race({"chiasm": getattr(ours, kind)} | peers, items, each, args.rounds)
    print(json.dumps({"hardware": str(hardware)} | figures))


if __name__ == "__main__":
    main()
