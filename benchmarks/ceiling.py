"""Each model's pre-training step as a share of the matrix-product ceiling. Runs offline, on CPU or CUDA.

    python benchmarks/ceiling.py

The step is the real one, with the model's default objectives, on 36 cached regions or cells for each
photo; SOHO's CNN is left out. The ceiling is `torch.matmul`'s best rate, measured between the steps.
"""

import argparse
import json
import os
import tempfile
from functools import partial

import numpy as np
import workload
from train_step import hardware, product_rates, timed

from chiasm.models import MODELS
from chiasm.models.bert_based import BertBased
from chiasm.models.scale import Scale


def measure(model: str, args: argparse.Namespace) -> dict[str, float]:
    machine, steps = hardware(args.device), args.warm_up + args.batches
    lengths = workload.draw_lengths(steps * args.batch_size, adaptive=False)
    stepper = workload.chiasm_stepper(lengths, workload.SHAPES[args.size], args.batch_size, machine, model)
    seconds, flops, rates = [], [], []
    for step in range(steps):
        taken = timed(partial(stepper, step, workload.LEARNING_RATE), machine)
        if step >= args.warm_up:
            seconds.append(taken)
            flops.append(workload.step_flops(stepper, step))
            rates.append(
                [
                    rate
                    for name, rate in product_rates(machine, args.size).items()
                    if name.startswith("matmul")
                ]
            )
    ceiling = np.mean(rates, 0).max()
    figures = {
        "seconds": np.mean(seconds),
        "ceiling_gflops": ceiling / 1e9,
        "share": sum(flops) / sum(seconds) / ceiling,
    }
    return {name: round(float(value), 3) for name, value in figures.items()}


def main() -> None:
    models = [name for name, kind in MODELS.items() if issubclass(kind, BertBased) and kind is not Scale]
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--models", nargs="+", default=models, choices=models)
    options.add_argument("--device", default="auto")
    options.add_argument("--size", default="base", choices=workload.SHAPES)
    options.add_argument("--batch-size", type=int, default=64)
    options.add_argument("--batches", type=int, default=3)
    options.add_argument("--warm-up", type=int, default=2)
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CHIASM_CACHE"] = scratch
        for model in args.models:
            print(
                json.dumps({"model": model, "hardware": str(hardware(args.device))} | measure(model, args)),
                flush=True,
            )


if __name__ == "__main__":
    main()
