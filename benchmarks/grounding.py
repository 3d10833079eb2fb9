"""Phrase grounding on Flickr30k Entities (Plummer et al., 2017), over Flickr8k's photos and splits.

    python benchmarks/grounding.py ENTITIES FLICKR8K --out runs/phrases

The two sets' own splits disagree, so Flickr8k's hold. Any of a phrase's boxes counts as right.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import chiasm

RECIPE = Path(__file__).parents[1] / "recipes/entities-chiasm-grounding.toml"


def read_phrases(
    entities: Path, flickr8k: Path, table: Path, most: dict[str, int | None]
) -> list[dict[str, Any]]:
    """Of the first `most` photos in each split's list."""
    chiasm.import_dataset("flickr30k-entities", entities, table, flickr8k / "images")
    split_of = {
        name: split
        for split, listed in (("train", "train"), ("val", "dev"), ("test", "test"))
        for name in (flickr8k / f"Flickr_8k.{listed}Images.txt").read_text().split()[: most.get(split)]
    }
    rows = [json.loads(line) for line in table.read_text(encoding="utf-8").splitlines()]
    return [
        row | {"image": table.parent / row["image"], "split": split_of[name]}
        for row in rows
        if (name := Path(row["image"]).name) in split_of
    ]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("entities", type=Path)
    options.add_argument("flickr8k", type=Path)
    options.add_argument("--out", type=Path, required=True)
    options.add_argument("--training-photos", type=int, help="The default is all 6,000.")
    args = options.parse_args()
    most = {"train": args.training_photos, "val": 300}
    rows = read_phrases(args.entities, args.flickr8k, args.out / "entities.jsonl", most)
    run = chiasm.finetune(rows, config=RECIPE, out=args.out / "run", resume=True)
    print(json.dumps(run.evaluate(rows) | {name: run.metrics[name] for name in ("steps", "seconds")}))


if __name__ == "__main__":
    main()
