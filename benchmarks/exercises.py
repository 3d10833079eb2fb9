"""Each understanding task on generated data, beside the same model given other rows' pictures. Runs offline.

    python benchmarks/exercises.py --out runs/exercises

It pre-trains a tiny model on the scenes' captions, fine-tunes it on each table, and scores the test rows.
Run it again to resume.
"""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

import chiasm
from chiasm.data.exercises import write_exercises
from chiasm.data.routes import write_buildings

SCENES, BUILDINGS, PRETRAINING_STEPS = 2000, 100, 1200
# Each table's task, score and steps.
EXERCISES = {
    "vqa": ("vqa", "accuracy", 1500),
    "facts_vqa": ("vqa", "accuracy", 1500),
    "pairs": ("classify", "accuracy", 800),
    "choice": ("choice", "accuracy", 2400),
    "mentions": ("choice", "accuracy", 800),
    "grounding": ("grounding", "r1", 300),
    "referring": ("grounding", "r1", 300),
    "relation": ("relation", "precision_at_1", 100),
    "relation_detection": ("relation", "precision_at_1", 200),
    "routes": ("navigate", "success", 300),
}


def with_other_pictures(table: Path) -> Path:
    """A copy of the test rows, in which each shows another's photo; or each view another view's."""
    rng = np.random.default_rng(0)
    rows = [row for row in map(json.loads, table.read_text().splitlines()) if row["split"] == "test"]
    if "graph" not in rows[0]:
        shuffle(rows, rng)
    for graph in {row["graph"] for row in rows if "graph" in row}:
        building = json.loads((table.parent / graph).read_text())
        shuffle([view for node in building["nodes"].values() for view in node["views"]], rng)
        (table.parent / f"{graph}.shuffled.json").write_text(json.dumps(building))
    rows = [row | {"graph": f"{row['graph']}.shuffled.json"} if "graph" in row else row for row in rows]
    (copy := table.with_suffix(".shuffled.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    return copy


def shuffle(holders: list[dict[str, Any]], rng: np.random.Generator) -> None:
    for holder, image in zip(
        holders, [holders[n]["image"] for n in rng.permutation(len(holders))], strict=True
    ):
        holder["image"] = image


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--out", type=Path, required=True)
    options.add_argument("--model", default="visualbert")
    options.add_argument("--tables", nargs="+", default=list(EXERCISES), choices=EXERCISES)
    args = options.parse_args()
    logging.getLogger("chiasm").setLevel(logging.ERROR)
    tables = write_exercises(args.out / "scenes", SCENES)
    tables["routes"] = write_buildings(args.out / "buildings", BUILDINGS)
    common = {"resume": True, "validations": 2}
    start = chiasm.pretrain(
        args.out / "scenes/captions.jsonl",
        out=args.out / args.model / "start",
        model=args.model,
        size="tiny",
        steps=PRETRAINING_STEPS,
        batch_size=64,
        **common,
    )
    for name in args.tables:
        (task, score, steps), table = EXERCISES[name], tables[name]
        settings = {"task": task, "steps": steps, "facts": tables["facts"] if name == "facts_vqa" else None}
        out = args.out / args.model / name
        run = chiasm.finetune(table, model=start.path, out=out, **common, **settings)
        own, shuffled = (round(run.evaluate(each)[score], 1) for each in (table, with_other_pictures(table)))
        print(
            json.dumps({"table": name, score: own, "shuffled": shuffled, "seconds": run.metrics["seconds"]}),
            flush=True,
        )


if __name__ == "__main__":
    main()
