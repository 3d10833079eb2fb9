"""What SCALE gains from more modalities, from incomplete rows and from its weights. Runs offline.

    python benchmarks/modalities.py --out runs/modalities

It trains tiny models on 2,000 generated products. Each of a product's modalities shows one of the five
two-valued traits that make up its label. Scores are on the 200 test products. Run it again to resume.
"""

import argparse
import json
import logging
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

import chiasm
from chiasm.config import MODALITIES
from chiasm.data.products import write_products

PRODUCTS, STEPS, LABELLED, FEW_STEPS = 2000, 400, 100, 100

Rows = list[dict[str, Any]]


def train(verb: Any, rows: Rows, out: Path, **settings: Any) -> chiasm.Run:
    return verb(rows, out=out, resume=True, **{"model": "scale", "size": "tiny", "steps": STEPS} | settings)


def without(rows: Rows, absent: np.ndarray) -> Rows:
    """`absent` is [rows, modalities]."""
    return [
        row | {role: None for role, is_absent in zip(MODALITIES, marks, strict=True) if is_absent}
        for row, marks in zip(rows, absent, strict=True)
    ]


def half_missing(rows: Rows) -> Rows:
    """Each modality by a coin's toss, tossed again for a row that would have none."""
    rng = np.random.default_rng(0)
    absent = np.ones((len(rows), len(MODALITIES)), bool)
    while (empty := absent.all(1)).any():
        absent[empty] = rng.random((empty.sum(), len(MODALITIES))) < 0.5
    return without(rows, absent)


def ladder(rows: Rows, out: Path) -> dict[str, float]:
    accuracies = {}
    for count in range(1, len(MODALITIES) + 1):
        some = without(rows, np.tile(np.arange(len(MODALITIES)) >= count, (len(rows), 1)))
        run = train(chiasm.finetune, some, out / f"ladder-{count}", task="classify")
        accuracies[",".join(MODALITIES[:count])] = run.evaluate(some)["accuracy"]
    return accuracies


def incomplete(rows: Rows, out: Path) -> dict[str, dict[str, float]]:
    """Both are validated on the same rows."""
    holed = half_missing(rows)
    complete = [row for row in holed if row["split"] != "train" or all(row[role] for role in MODALITIES)]
    results = {}
    for name, training in ("all", holed), ("complete", complete):
        run = train(chiasm.finetune, training, out / f"rows-{name}", task="classify")
        results[name] = {"training_rows": run.metrics["training_rows"]} | {
            f"accuracy_on_{kind}": run.evaluate(test, score_unknown_labels=True)["accuracy"]
            for kind, test in (("incomplete", holed), ("whole", rows))
        }
    return results


def weights(rows: Rows, out: Path, kind: str, seed: int) -> dict[str, float]:
    """After pre-training: retrieval between each two modalities, and a classifier from few labels."""
    name = f"{kind}-{seed}"
    run = train(chiasm.pretrain, rows, out / f"weights-{name}", modality_weights=kind, seed=seed)
    # Only the colour and the shape are common to all of a product's modalities.
    by_kind = [row | {"label": f"{row['colour']} {row['shape']}"} for row in rows]
    across = [run.evaluate(by_kind, query=a, gallery=b)["map_at_10"] for a, b in permutations(MODALITIES, 2)]
    few = [row for number, row in enumerate(rows) if row["split"] != "train" or number < 1.25 * LABELLED]
    tuned = train(
        chiasm.finetune, few, out / f"few-{name}", task="classify", model=run.path, steps=FEW_STEPS, seed=seed
    )
    return {
        "map_at_10": float(np.mean(across)),
        "accuracy": tuned.evaluate(rows, score_unknown_labels=True)["accuracy"],
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--out", type=Path, required=True)
    out = options.parse_args().out
    logging.getLogger("chiasm").setLevel(logging.ERROR)
    table = write_products(out / "products", PRODUCTS)
    rows = [
        row | {role: table.parent / row[role] for role in ("image", "video", "audio")}
        for row in map(json.loads, table.read_text().splitlines())
    ]
    print(json.dumps({"ladder": ladder(rows, out)}), flush=True)
    print(json.dumps({"incomplete": incomplete(rows, out)}), flush=True)
    for kind in ("harmonised", "uniform"):
        print(json.dumps({kind: [weights(rows, out, kind, seed) for seed in range(3)]}), flush=True)


if __name__ == "__main__":
    main()
