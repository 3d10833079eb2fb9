"""`chiasm serve` under load, against the offline batch rate on the same photos.

    python benchmarks/serve.py PHOTOS --json

The service is a process of its own, and the clients are threads of this one, each sending a photo as soon as
its last is answered. No photo is sent twice. Offline is `Run.embed` on a table, with an empty cache: half
of the photos before the load and half after, so that a drifting machine favours neither side. Meanwhile one
more client sends broken photos, at most one a second, which must fail alone.
"""

import argparse
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import chiasm
from chiasm.files import cache_folder

WARM_UP, ALONE = 16, 16


class Reply(NamedTuple):
    photo: Path
    status: int
    seconds: float
    vector: list[float] | None


@contextmanager
def serving(model: str, options: list[str]) -> Iterator[int]:
    command = [sys.executable, "-m", "chiasm", "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    yield int(found[1])
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The service did not start.")
        finally:
            process.send_signal(signal.SIGINT)


def post(connection: HTTPConnection, photo: Path, length: int | None = None) -> Reply:
    began, mark = time.perf_counter(), os.urandom(16).hex()
    head = f'--{mark}\r\nContent-Disposition: form-data; name="image"; filename="photo"\r\n\r\n'
    body = head.encode() + photo.read_bytes()[:length] + f"\r\n--{mark}--\r\n".encode()
    connection.request("POST", "/embed", body, {"Content-Type": f"multipart/form-data; boundary={mark}"})
    response = connection.getresponse()
    vector = json.loads(response.read()).get("vector")
    return Reply(photo, response.status, time.perf_counter() - began, vector)


def under_load(port: int, photos: list[Path], clients: int, seconds: float) -> tuple[list, list, float]:
    """The replies to whole photos, those to broken ones, and the time until the last of the first."""
    unsent, began = iter(photos), time.perf_counter()

    def client(_: int) -> list[Reply]:
        connection, replies = HTTPConnection("127.0.0.1", port), []
        while time.perf_counter() - began < seconds and (photo := next(unsent, None)):
            replies.append(post(connection, photo))
        return replies

    def breaker() -> list[Reply]:
        connection, replies = HTTPConnection("127.0.0.1", port), []
        while time.perf_counter() - began < seconds:
            replies.append(post(connection, photos[0], length=2000))
            time.sleep(max(1 - replies[-1].seconds, 0))
        return replies

    with ThreadPoolExecutor(clients + 1) as pool:
        broken = pool.submit(breaker)
        replies = [reply for each in pool.map(client, range(clients)) for reply in each]
        elapsed = time.perf_counter() - began
    return replies, broken.result(), elapsed


def offline(run: chiasm.Run, photos: list[Path], vectors: dict[Path, np.ndarray]) -> float:
    began = time.perf_counter()
    rows = run.embed([{"image": photo} for photo in photos])
    vectors |= {photo: row["vector"] for photo, row in zip(photos, rows, strict=True)}
    return time.perf_counter() - began


def measure(args: argparse.Namespace, cache: Path) -> dict[str, float]:
    photos = sorted(args.photos.glob("*.jpg"))
    warm, photos, half = photos[:WARM_UP], photos[WARM_UP:], args.offline // 2
    run, expected = chiasm.load(args.model), dict[Path, np.ndarray]()
    offline(run, warm, {})
    with serving(args.model, ["--batch-size", args.batch_size] if args.batch_size else []) as port:
        under_load(port, warm, args.clients, 1)
        offline_seconds = offline(run, photos[:half], expected)
        cached = sum(1 for _ in cache.rglob("*"))
        replies, broken, elapsed = under_load(port, photos, args.clients, args.seconds)
        connection = HTTPConnection("127.0.0.1", port)
        alone = [post(connection, photo) for photo in photos[:ALONE]]
        written = sum(1 for _ in cache.rglob("*")) - cached
        offline_seconds += offline(run, photos[half : 2 * half], expected)
    answered = [reply for reply in replies if reply.status == 200]
    pairs = np.array([(r.vector, expected[r.photo]) for r in answered if r.photo in expected])
    rates = len(answered) / elapsed, 2 * half / offline_seconds
    median, slow = np.percentile([reply.seconds for reply in replies], [50, 99])
    return {
        "clients": args.clients,
        "seconds": elapsed,
        "requests": len(replies),
        "errors": len(replies) - len(answered),
        "served_per_second": rates[0],
        "offline_per_second": rates[1],
        "ratio": rates[0] / rates[1],
        "compared": len(pairs),
        "largest_difference": float(np.abs(pairs[:, 0] - pairs[:, 1]).max()),
        "cosine_min": float(pairs.prod(1).sum(1).min()),
        "broken_sent": len(broken),
        "broken_refused": sum(reply.status == 422 for reply in broken),
        "median_ms": 1000 * median,
        "p99_ms": 1000 * slow,
        "alone_ms": 1000 * float(np.median([reply.seconds for reply in alone])),
        "files_cached_by_service": written,
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("photos", type=Path, help="a folder of more JPEG files than a minute takes")
    options.add_argument("--model", default="google/siglip2-base-patch16-224")
    options.add_argument("--clients", type=int, default=16)
    options.add_argument("--seconds", type=float, default=60)
    options.add_argument("--offline", type=int, default=256, help="how many photos the offline side embeds")
    options.add_argument("--batch-size", help="the service's")
    options.add_argument("--json", action="store_true")
    args = options.parse_args()
    logging.getLogger("chiasm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as cache:
        (programs := cache_folder() / "int8").mkdir(parents=True, exist_ok=True)
        Path(cache, "int8").symlink_to(programs)  # Compiled layers are no photo's features.
        os.environ["CHIASM_CACHE"] = cache
        figures = measure(args, Path(cache))
    print(json.dumps(figures) if args.json else "\n".join(f"{k:24} {v:.6g}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
