"""SCALE on real sound: the Free Spoken Digit Dataset (Jackson and contributors), with every default.

    python benchmarks/spoken_digits.py FSDD --out runs/digits

The folder holds `recordings/<digit>_<speaker>_<take>.wav`. Takes 0 to 4 are the test part, as its makers say.
"""

import argparse
import json
from pathlib import Path

import chiasm


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("folder", type=Path)
    options.add_argument("--out", required=True)
    args = options.parse_args()
    rows = []
    for path in sorted(args.folder.glob("recordings/*.wav")):
        digit, _, take = path.stem.split("_")
        rows.append({"audio": path, "label": digit, "split": "test" if int(take) < 5 else "train"})
    run = chiasm.finetune(rows, model="scale", task="classify", out=args.out, resume=True)
    print(json.dumps(run.evaluate(rows) | {"training_seconds": run.metrics["seconds"]}))


if __name__ == "__main__":
    main()
