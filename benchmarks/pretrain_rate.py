"""How much of the bare step's rate `chiasm pretrain` keeps, from the start of its process to the end.

    python benchmarks/pretrain_rate.py rows.jsonl

The command runs at base size with 64 pairs and 36 regions, like `train_step.py`'s fixed case, whose step
is timed just before and after it. A first, one-step run fills the cache, so extraction is left out.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import train_step

FLAGS = ["--model", "visualbert", "--size", "base", "--batch-size", "64", "--overwrite"]
FLAGS += ["--min-regions", "35", "--max-regions", "35"]


def bare_seconds(cache: str) -> float:
    os.environ["CHIASM_CACHE"] = cache
    args = train_step.options.parse_args([])
    side = train_step.Ours(args, adaptive=False)
    times = [side.step(number) for number in range(train_step.WARM_UP + args.batches)]
    return sum(times[train_step.WARM_UP :]) / args.batches


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data")
    options.add_argument("--steps", default="300")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")

        def pretrain(*flags: str) -> float:
            began = time.perf_counter()
            command = [sys.executable, "-m", "chiasm", "pretrain", args.data, "--out", run, *FLAGS, *flags]
            subprocess.run(command, check=True, stdout=sys.stderr)
            return time.perf_counter() - began

        def bare() -> float:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                return process.submit(bare_seconds, scratch).result()

        pretrain("--steps", "1", "--plain-start")
        before, whole, after = bare(), pretrain("--steps", args.steps), bare()
        metrics = json.loads((run / "metrics.json").read_bytes())
    stepping = metrics["steps"] * (before + after) / 2
    figures = {
        "kept_whole_process": stepping / whole,
        "kept_while_training": stepping / metrics["seconds"],  # with validation and saving
        "steps": metrics["steps"],
        "process_seconds": whole,
        "bare_step_seconds_before": before,
        "bare_step_seconds_after": after,
    }
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
