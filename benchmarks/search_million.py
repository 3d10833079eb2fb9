"""A million vectors: recall against exact search, time against a NumPy scan, and resident memory.

    chiasm index flickr8k/images --out photos
    python benchmarks/search_million.py build photos flickr8k.jsonl million
    python benchmarks/search_million.py measure million

The million are drawn around the real vectors in `photos`, with their mean and covariance. Two that are drawn
around one photo are as alike as a real photo and its nearest neighbour. The queries are real: captions from
the table, which lie far from all photos, and photos that none of the million was drawn around. `build` also
scores the approximate index on the real vectors alone, probing the same share of it as of the million.

A time is from a query's vector to its results with their fields. The searches run in a process of their
own, in turns with the scan, and its memory is read before and after it loads the model and searches by text.
"""

import argparse
import json
import math
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import chiasm
from chiasm.searching import lance, snapshot
from chiasm.searching.conditions import read_filter
from chiasm.searching.fields import Column
from chiasm.searching.folder import IndexFolder
from chiasm.searching.snapshot import Snapshot
from chiasm.searching.writing import ROWS_IN_FILE, Writer

K, QUERIES, TURNS, SCANS_IN_TURN = 10, 200, 4, 5
SHELF, SHELVES = Column("shelf", has_lists=False, has_numbers=True), 100
FILTERS = {"half": "shelf<50", "hundredth": "shelf=7"}


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def drawn_around(photos: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Vectors and their shelves. A shelf holds whole clusters, as a shop's category does."""
    rng, mean = np.random.default_rng(0), photos.mean(0)
    nearest = np.sort(photos[:1000] @ photos.T)[:, -2].mean()
    shared = float((nearest - mean @ mean) / (1 - mean @ mean))
    variances, axes = np.linalg.eigh(np.cov(photos.T))
    spread = (axes * np.sqrt((1 - shared) * variances.clip(0))).T.astype(np.float32)
    for start in range(0, count, ROWS_IN_FILE):
        centres = rng.integers(len(photos), size=min(ROWS_IN_FILE, count - start))
        noise = rng.standard_normal((len(centres), len(spread)), np.float32) @ spread
        yield unit(mean + math.sqrt(shared) * (photos[centres] - mean) + noise), centres % SHELVES


def write(table: Path, pieces: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
    writer, count = Writer(table), 0
    for vectors, shelves in pieces:
        records = [
            {"id": str(item), "item": item, SHELF.text: str(shelf), SHELF.number: shelf}
            | {"shown": json.dumps({"id": str(item), "image": f"photos/{item}.jpg", "shelf": shelf})}
            for item, shelf in enumerate(shelves.tolist(), count)
        ]
        writer.put(records, vectors, [SHELF], are_new=True)
        count += len(records)
    return writer.finish(0)


@cache
def opened(table: Path) -> Snapshot:
    return Snapshot(lance.open_table(table))


def table_of(index: Path) -> Path:
    return (folder := IndexFolder(index)).table(folder.read())


def search(table: Path, queries: np.ndarray, where: str | None = None) -> list[tuple[list[int], float]]:
    now = opened(table)

    def one(query: np.ndarray) -> list[int]:
        return [int(each["id"]) for each in now.nearest(query, K, read_filter(where, [SHELF])).values()]

    return [timed(one, query) for query in queries]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def best(scores: np.ndarray) -> np.ndarray:
    return np.argpartition(scores, -K)[..., -K:]


def recall(found: list[tuple[list[int], float]], truth: np.ndarray) -> float:
    return statistics.mean(len({*ids} & {*true}) / K for (ids, _), true in zip(found, truth, strict=True))


def median_ms(outcomes: list[tuple[Any, float]]) -> float:
    return round(1000 * statistics.median(seconds for _, seconds in outcomes), 1)


def peak_gb() -> float:
    return round(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9, 2)


def search_by_words(index: Path) -> None:
    chiasm.search(index, "a dog runs on the beach")


def build(real: Path, captions: Path, out: Path, count: int) -> dict[str, Any]:
    vectors = lance.as_matrix(lance.scan(lance.open_table(table_of(real)), ["vector"])["vector"])
    photos, rows = vectors[QUERIES:], captions.read_bytes().splitlines()
    said = [{"text": json.loads(row)["text"]} for row in rows[:: len(rows) // QUERIES][:QUERIES]]
    texts = np.stack([each["vector"] for each in chiasm.Index(real).run.embed_each(said)])
    probes = round(math.sqrt(len(photos) / count) * snapshot.PROBED_PARTITIONS)
    figures = {}
    with tempfile.TemporaryDirectory() as scratch, patch.object(snapshot, "MOST_EXACT_ROWS", 0):
        write(table := Path(scratch, "real.lance"), [(photos, np.zeros(len(photos), int))])
        figures["real_recall"] = recall(search(table, texts), best(texts @ photos.T))
        with patch.object(snapshot, "PROBED_PARTITIONS", probes):
            figures["real_recall_at_same_share"] = recall(search(table, texts), best(texts @ photos.T))
    out.mkdir()
    np.savez(out / "queries.npz", text=texts, image=vectors[:QUERIES])
    IndexFolder(out).write(IndexFolder(real).read())
    rows_written, seconds = timed(write, table_of(out), drawn_around(photos, count))
    size = sum(path.stat().st_size for path in out.rglob("*"))
    return figures | {"rows": rows_written, "build_seconds": round(seconds), "disk_gb": round(size / 1e9, 2)}


def measure(index: Path) -> dict[str, Any]:
    table, queries = table_of(index), np.load(index / "queries.npz")
    stored = lance.scan(lance.open_table(table), ["vector", SHELF.number])
    matrix, shelves = lance.as_matrix(stored["vector"]), stored[SHELF.number].to_numpy()
    del stored
    texts, scores, found, scans = queries["text"], queries["text"] @ matrix.T, [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as searcher:

        def ask(*arguments: Any) -> Any:
            return searcher.submit(*arguments).result()

        figures = {"rows": len(matrix), "first_ms": median_ms(ask(search, table, queries["image"][:1]))}
        by_photo = ask(search, table, queries["image"])
        for some in np.array_split(texts, TURNS):
            found += ask(search, table, some)
            scans += [timed(lambda query: best(matrix @ query), query) for query in some[:SCANS_IN_TURN]]
        figures |= {
            "recall": recall(found, best(scores)),
            "ms": median_ms(found),
            "scan_ms": median_ms(scans),
        }
        figures["ratio_scan"] = round(figures["scan_ms"] / figures["ms"], 1)
        figures["recall_by_photo"] = recall(by_photo, best(queries["image"] @ matrix.T))
        for (name, where), passes in zip(FILTERS.items(), [shelves < 50, shelves == 7], strict=True):
            some = ask(search, table, texts[:40], where)
            figures[name] = {"recall": recall(some, best(scores[:40] - 9 * ~passes)), "ms": median_ms(some)}
        figures["resident_gb"] = ask(peak_gb)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as searcher:
        ask(search_by_words, index)
        return figures | {"resident_gb_with_model": ask(peak_gb)}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    steps = options.add_subparsers(required=True)
    building, measuring = steps.add_parser("build"), steps.add_parser("measure")
    building.add_argument("real", type=Path, help="an index of real photos")
    building.add_argument("captions", type=Path, help="JSON Lines, with text")
    building.add_argument("out", type=Path)
    building.add_argument("--count", type=int, default=1_000_000)
    building.set_defaults(step=build)
    measuring.add_argument("index", type=Path)
    measuring.set_defaults(step=measure)
    given = vars(options.parse_args())
    print(json.dumps(given.pop("step")(**given)))


if __name__ == "__main__":
    main()
