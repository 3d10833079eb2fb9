"""Indexing a folder, indexing it again unchanged, and a first search, each as a fresh `chiasm` process.

    python benchmarks/search_again.py flickr8k/images --model MODEL

The first time is shorter if the model is light or its features are cached, which makes the share larger.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

REPEATS = 3


def timed(*arguments: str) -> tuple[dict[str, Any], float]:
    began = time.perf_counter()
    command = [sys.executable, "-m", "chiasm", *arguments, "--json"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout), time.perf_counter() - began


def median_seconds(*arguments: str) -> float:
    return statistics.median(timed(*arguments)[1] for _ in range(REPEATS))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("folder")
    options.add_argument("--model")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as out:
        indexing = ["index", args.folder, "--out", out, *["--model", args.model] * bool(args.model)]
        made, first = timed(*indexing)
        again, search = median_seconds(*indexing), median_seconds("search", out, "a dog on the beach")
    seconds = {"first_seconds": first, "again_seconds": again, "search_seconds": search}
    figures = seconds | {"again_percent": 100 * again / first}
    print(json.dumps({"rows": made["rows"]} | {name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
