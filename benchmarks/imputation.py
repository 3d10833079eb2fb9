"""SCALE's pre-training step when four rows in five lack video and sound: skipping them, against zeros.

    python benchmarks/imputation.py

The step is the real one, on cached features, and the two settings take their steps in turn on the same rows.
The fifth row has the longest clips that are read: 12 frames and 12 seconds. Runs offline, on CPU or CUDA.
"""

import argparse
import json
import os
import tempfile
from functools import partial

import numpy as np
import workload
from train_step import hardware, timed

# Tokens of the title, fields of the table, and regions.
ROWS = {"catalogue": (14, 5, 11), "m5product": (36, 15, 37)}


def measure(rows: str, args: argparse.Namespace) -> dict[str, float]:
    machine, steps = hardware(args.device), args.warm_up + args.batches
    count, (words, fields, regions) = steps * args.batch_size, ROWS[rows]
    lengths = workload.Lengths(np.full(count, words), np.full(count, regions), fields, range(0, count, 5))
    shape = workload.SHAPES[args.size]
    steppers = {
        missing: workload.chiasm_stepper(lengths, shape, args.batch_size, machine, "scale", missing=missing)
        for missing in ("skip", "zeros")
    }
    seconds = [
        [timed(partial(stepper, step, workload.LEARNING_RATE), machine) for stepper in steppers.values()]
        for step in range(steps)
    ]
    skip, zeros = np.mean(seconds[args.warm_up :], 0).tolist()
    return {"skip_seconds": round(skip, 3), "zeros_seconds": round(zeros, 3), "ratio": round(zeros / skip, 2)}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    options.add_argument("--device", default="auto")
    options.add_argument("--size", default="small", choices=workload.SHAPES)
    options.add_argument("--batch-size", type=int, default=32)
    options.add_argument("--batches", type=int, default=10)
    options.add_argument("--warm-up", type=int, default=2)
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CHIASM_CACHE"] = scratch
        for rows in args.rows:
            figures = {"rows": rows, "hardware": str(hardware(args.device))} | measure(rows, args)
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
