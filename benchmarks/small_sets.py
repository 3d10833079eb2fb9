"""VQA, referring expressions and entailment on small real sets, each beside a model that sees no picture.

    python benchmarks/small_sets.py COCO ESNLIVE FLICKR8K --phrases runs/phrases/run --out runs/small

COCO holds `vqa/` and `refcoco/`, which are split by photo: 3 in 5 for training, and 1 each for validation and
test. Entailment trains on e-SNLI-VE's dev rows, and is tested on its test rows. `--phrases` is the run of
grounding.py, from which RefCOCO starts. Its blind model sees one grey photo, as it needs some patches, and
the boxes of the nearest texts give a second baseline.
"""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.feature_extraction.text import TfidfVectorizer

import chiasm
from chiasm.metrics.boxes import iou

NEIGHBOURS = 100

Rows = list[dict[str, Any]]


def imported(name: str, source: Path, images: Path, out: Path) -> Rows:
    chiasm.import_dataset(name, source, table := out / f"{name}.jsonl", images)
    rows = map(json.loads, table.read_text(encoding="utf-8").splitlines())
    return [row | {"image": table.parent / row["image"]} for row in rows]


def fifth(row: dict[str, Any]) -> int:
    return zlib.crc32(row["image"].name.encode()) % 5


def by_photo(rows: Rows) -> Rows:
    return [row | {"split": ("test", "val", "train")[min(fifth(row), 2)]} for row in rows]


def by_words_alone(rows: Rows) -> float:
    """R@1 of the box that most of the likest training expressions agree on."""
    train, test = ([row for row in rows if row["split"] == split] for split in ("train", "test"))
    words = TfidfVectorizer().fit(row["text"] for row in train)
    known, asked = (words.transform(row["text"] for row in some) for some in (train, test))
    boxes, hits = np.array([row["target_boxes"][0] for row in train]), []
    for row, likeness in zip(test, (asked @ known.T).toarray(), strict=True):
        near = boxes[np.argsort(-likeness)[:NEIGHBOURS]]
        hits.append(iou(near[(iou(near, near) >= 0.5).sum(1).argmax()], row["target_boxes"]).max() >= 0.5)
    return 100 * float(np.mean(hits))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for folder in ("coco", "esnlive", "flickr8k"):
        options.add_argument(folder, type=Path)
    options.add_argument("--phrases", default="chiasm")
    options.add_argument("--out", type=Path, required=True)
    options.add_argument("--sets", nargs="+", default=["vqa", "snli-ve", "refcoco"])
    args = options.parse_args()
    for name in args.sets:
        if name == "snli-ve":
            rows = imported(name, args.esnlive, args.flickr8k / "images", args.out)
            rows = [row | {"split": "train"} if row["split"] == "val" and fifth(row) else row for row in rows]
        else:
            rows = by_photo(imported(name, args.coco / name, args.coco, args.out))
        settings: dict[str, Any] = {"task": "vqa" if name == "vqa" else "classify", "epochs": 5}
        blind = [row | {"image": None} for row in rows]
        if name == "refcoco":
            settings = {"task": "grounding", "model": args.phrases, "epochs": 10}
            print(json.dumps({"set": name, "kind": "nearest_texts", "r1": by_words_alone(rows)}), flush=True)
            sizes = {row["image"]: Image.open(row["image"]).size for row in rows}
            greys = {size: Image.new("RGB", size, "grey") for size in set(sizes.values())}
            blind = [row | {"image": greys[sizes[row["image"]]]} for row in rows]
        for kind, data in ("with_photos", rows), ("text_only", blind):
            out, overlap = args.out / f"{name}-{kind}", data is blind  # The split is by photo all the same.
            run = chiasm.finetune(data, out=out, resume=True, allow_overlap=overlap, **settings)
            print(json.dumps({"set": name, "kind": kind} | run.evaluate(data, split="test")), flush=True)


if __name__ == "__main__":
    main()
