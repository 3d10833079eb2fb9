"""Seconds and peak memory of `chiasm import vqa`, in a fresh process, on files the size of VQA v2's train.

    python benchmarks/import_rate.py

The files are generated, with every official field, and the photos are empty files.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

QUESTIONS_PER_PHOTO = 5.36
DISTINCT_ANSWERS = 160_000


def write_list(path: Path, key: str, records: Iterable[object]) -> None:
    """One record at a time: a child's peak memory counts its parent's at the fork."""
    with path.open("w") as file:
        file.write(f'{{"data_subtype": "train2014", "{key}": [')
        file.writelines(", " * bool(number) + json.dumps(record) for number, record in enumerate(records))
        file.write("]}")


def generate(folder: Path, count: int) -> None:
    chance = random.Random(0)

    def ids(number: int) -> dict[str, int]:
        return {"question_id": number, "image_id": int(number / QUESTIONS_PER_PHOTO)}

    def annotation(number: int) -> dict[str, object]:
        texts = [f"word {int(DISTINCT_ANSWERS ** chance.random())}" for _ in range(10)]
        answers = [{"answer": a, "answer_confidence": "yes", "answer_id": n} for n, a in enumerate(texts, 1)]
        kinds = {"question_type": "what is the", "answer_type": "other", "multiple_choice_answer": texts[0]}
        return ids(number) | kinds | {"answers": answers}

    questions = (ids(n) | {"question": f"What is the thing beside number {n}?"} for n in range(count))
    write_list(folder / "v2_OpenEnded_mscoco_train2014_questions.json", "questions", questions)
    write_list(folder / "v2_mscoco_train2014_annotations.json", "annotations", map(annotation, range(count)))
    (folder / "train2014").mkdir()
    for photo in range(ids(count - 1)["image_id"] + 1):
        (folder / f"train2014/COCO_train2014_{photo:012}.jpg").touch()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--questions", type=int, default=444_000)
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as name:
        generate(folder := Path(name), args.questions)
        size = sum(path.stat().st_size for path in folder.glob("*.json"))
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "chiasm", "import", "vqa", name, "-o", folder / "rows.jsonl"], check=True
        )
        seconds = time.perf_counter() - began
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = {"questions": args.questions, "input_mb": round(size / 1e6), "seconds": round(seconds, 1)}
    cpu = round(usage.ru_utime + usage.ru_stime, 1)
    print(json.dumps(figures | {"cpu_seconds": cpu, "peak_rss_gb": round(peak / 1e9, 2)}))


if __name__ == "__main__":
    main()
