"""Retrieval in two stages beside scoring every pair with the fusion layers: recall and seconds.

    python benchmarks/rerank.py RUN rows.jsonl

Each time is a whole `Run.evaluate`, reading the table included, with the model loaded and the cache
full. The two stages are timed before and after the long pass, against a drift in the machine's speed.
"""

import argparse
import json
import time

import chiasm


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("run")
    options.add_argument("data")
    options.add_argument("--split")
    options.add_argument("--max-photos", type=int)
    args = options.parse_args()
    run = chiasm.load(args.run)

    def timed(candidates: int | None) -> dict[str, float]:
        began = time.perf_counter()
        scores = run.evaluate(
            args.data, task="retrieval", split=args.split, max_photos=args.max_photos, candidates=candidates
        )
        return scores | {"seconds": time.perf_counter() - began}

    rows = int(timed(None)["rows"])
    before, every_pair, after = timed(None), timed(rows), timed(None)
    seconds = (before["seconds"] + after["seconds"]) / 2
    figures = {
        "two_stages": before | {"seconds": seconds},
        "every_pair": every_pair,
        "times_cheaper": every_pair["seconds"] / seconds,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
