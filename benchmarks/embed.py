"""JPEG files to SigLIP 2 base's vectors on the CPU: Chiasm with no flag, beside other runtimes.

    python benchmarks/embed.py --json
    python benchmarks/embed.py --recall flickr8k.jsonl

The sides take turns on the same files, with the same allocator settings. Loading and compiling are left out.
Ours is the public `embed`, which also hashes each photo and writes its patches to an empty cache.
OpenVINO and transformers each run in two ways, and the faster counts: without native bf16, that is
transformers in fp32. Cosines are to transformers in fp32. ONNX Runtime and NNCF run if they are installed.

`--recall` instead scores retrieval on a table's test rows, in fp32 and with no flag.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import embed_peers as peers
import numpy as np
import torch

import chiasm
from chiasm.files import cache_folder
from chiasm.nn.hardware import has_native_bf16

SHARED = Path(os.environ.get("CHIASM_SHARED", Path(__file__).parents[2] / "shared"))
PHOTOS_A_TURN, PHOTOS_TO_CALIBRATE = 32, 16
PHOTOS_IF_EMULATED = 1  # Emulated bf16 would take longer than all the rest.

options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
options.add_argument("--json", action="store_true")
options.add_argument("--photos", type=Path, default=SHARED / "data/coco_original", help="a folder of JPEGs")
options.add_argument("--rounds", type=int, default=3, help=f"of {PHOTOS_A_TURN} photos each")
options.add_argument("--converted", type=Path, help="a folder that keeps the peers' converted models")
options.add_argument("--recall", type=Path, metavar="TABLE")


def build_sides(run: chiasm.Run, folder: Path, paths: Sequence[Path]) -> dict[str, peers.Embed]:
    def ours(some: Sequence[Path]) -> np.ndarray:
        return np.stack([row["vector"] for row in run.embed([{"image": path} for path in some], of="image")])

    folder.mkdir(parents=True, exist_ok=True)
    sides = {
        "chiasm": ours,
        "openvino_streams": peers.by_openvino(peers.openvino_file(folder), "THROUGHPUT", 1),
        "openvino_batches": peers.by_openvino(peers.openvino_file(folder), "LATENCY", peers.BATCH),
        "transformers_fp32": peers.by_transformers(torch.float32),
        "transformers_bf16": peers.by_transformers(torch.bfloat16),
    }
    if find_spec("onnxruntime") and find_spec("onnxscript"):
        sides["onnxruntime"] = peers.by_onnxruntime(folder)
    if find_spec("nncf"):
        quantised = peers.nncf_file(folder, paths[:PHOTOS_TO_CALIBRATE])
        sides["nncf_int8"] = peers.by_openvino(quantised, "THROUGHPUT", 1)
    return sides


def race(args: argparse.Namespace, scratch: Path) -> dict[str, object]:
    paths = sorted(args.photos.rglob("*.jpg"))
    if len(paths) < (wanted := args.rounds * PHOTOS_A_TURN):
        raise SystemExit(f"{args.photos} needs {wanted} .jpg files. Give another folder with --photos.")
    os.environ["CHIASM_CACHE"] = str(scratch)
    run = chiasm.load(peers.TOWERS, device="cpu")
    sides, native = build_sides(run, args.converted or scratch, paths), has_native_bf16(run.hardware.device)
    turns = [paths[start : start + PHOTOS_A_TURN] for start in range(0, wanted, PHOTOS_A_TURN)]
    seconds, done, cosines = Counter(), Counter(), defaultdict(list)
    for number, turn in enumerate([paths[: peers.BATCH], *turns]):  # The first warms up.
        shutil.rmtree(cache_folder() / "photos", ignore_errors=True)
        vectors = {}
        for name, embed in sides.items():
            some = turn if native or name != "transformers_bf16" else turn[:PHOTOS_IF_EMULATED]
            began = time.perf_counter()
            vectors[name] = torch.from_numpy(embed(some))
            seconds[name] += (time.perf_counter() - began) * bool(number)
            done[name] += len(some) * bool(number)
        for name, each in vectors.items() if number else ():
            cosines[name] += torch.cosine_similarity(each, vectors["transformers_fp32"][: len(each)]).tolist()
    rates = {name: done[name] / seconds[name] for name in sides}
    ratios = {
        f"ratio_{peer}": round(rates["chiasm"] / max(ways), 2)
        for peer in ("openvino", "transformers", "onnxruntime", "nncf_int8")
        if (ways := [rate for name, rate in rates.items() if name.startswith(peer)])
    }
    of_sides = {
        name: {
            "photos_a_second": round(rates[name], 2),
            "cosine_min": round(min(cosines[name]), 4),
            "cosine_mean": round(float(np.mean(cosines[name])), 4),
        }
        for name in sides
    }
    facts = {"hardware": str(run.hardware), "native_bf16": native, "photos": wanted}
    return facts | ratios | of_sides["chiasm"] | {"sides": of_sides}


def recall(table: Path, scratch: Path) -> dict[str, object]:
    exact = chiasm.load(peers.TOWERS, device="cpu", precision="fp32").evaluate(table, task="retrieval")
    os.environ["CHIASM_CACHE"] = str(scratch)  # The usual cache would answer with what fp32 just left there.
    fast = chiasm.load(peers.TOWERS, device="cpu").evaluate(table, task="retrieval")
    return {key: {"fp32": exact[key], "default": fast[key]} for key in ("t2i_r1", "i2t_r1")}


def main() -> None:
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):  # Converters print.
        figures = recall(args.recall, Path(scratch)) if args.recall else race(args, Path(scratch))
    print(json.dumps(figures, indent=None if args.json else 2))


if __name__ == "__main__":
    main()
