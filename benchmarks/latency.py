"""From a JPEG file and a text to an answer, one at a time, for several runs in turn.

    python benchmarks/latency.py rows.jsonl runs/soho runs/vl-bert

Each time is a whole `Run.predict` with the run loaded: decoding, the detector and CNN, and the fusion
layers. A single input never comes from the cache.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import chiasm

WARM_UP = 5


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data", type=Path, help="JSON Lines, with image and text")
    options.add_argument("runs", nargs="+")
    options.add_argument("--photos", type=int, default=50)
    args = options.parse_args()
    texts = {row["image"]: row["text"] for row in map(json.loads, args.data.read_bytes().splitlines())}
    runs, seconds = {name: chiasm.load(name) for name in args.runs}, {name: [] for name in args.runs}
    for image, text in list(texts.items())[: WARM_UP + args.photos]:
        for name, run in runs.items():
            began = time.perf_counter()
            run.predict(image=args.data.parent / image, text=text)
            seconds[name].append(time.perf_counter() - began)
    print(
        json.dumps(
            {
                name: {"median_ms": round(1000 * statistics.median(each[WARM_UP:]), 1)}
                for name, each in seconds.items()
            }
        )
    )


if __name__ == "__main__":
    main()
