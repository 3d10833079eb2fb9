"""Peak memory and time to hash a video and take its frames and sound, for ten seconds and for an hour.

    python benchmarks/media_memory.py

Both are H.264 and AAC in MP4, with a key frame every two seconds. The hour is the ten seconds over and over.
Each is read in a fresh process, from the page cache. Imports are left out of the times, but not of the peak.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from chiasm.data import media

SECONDS, FPS, WIDTH, HEIGHT, RATE = 10, 25, 640, 360, 48_000


def write_short(path: Path) -> None:
    rng = np.random.default_rng(0)
    picture = rng.integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(path, "w") as out:
        video = out.add_stream("libx264", FPS, {"g": str(2 * FPS), "preset": "veryfast", "crf": "28"})
        video.codec_context.width, video.codec_context.height = WIDTH, HEIGHT
        audio = out.add_stream("aac", RATE, layout="mono")
        for number in range(SECONDS * FPS):
            out.mux(video.encode(av.VideoFrame.from_ndarray(np.roll(picture, 3 * number, 1), "rgb24")))
        noise = rng.normal(0, 0.1, (1, SECONDS * RATE)).astype(np.float32)
        sound = av.AudioFrame.from_ndarray(noise, "flt", "mono")
        sound.sample_rate, sound.pts = RATE, 0
        out.mux([*video.encode(), *audio.encode(sound), *audio.encode()])


def write_repeated(short: Path, path: Path, repeats: int) -> None:
    with av.open(short) as source, av.open(path, "w") as out:
        copies = [out.add_stream_from_template(stream) for stream in source.streams]
        # A sound packet before time 0 only primes the decoder.
        packets = [packet for packet in source.demux() if packet.size and packet.pts >= 0]
        for repeat in range(repeats):
            for packet in packets:
                copy, shift = av.Packet(bytes(packet)), int(repeat * SECONDS / packet.time_base)
                copy.pts, copy.dts, copy.time_base = packet.pts + shift, packet.dts + shift, packet.time_base
                copy.is_keyframe, copy.stream = packet.is_keyframe, copies[packet.stream_index]
                out.mux(copy)


def peak_mib() -> float:
    """Unlike `getrusage`, this does not start from the peak of the parent process."""
    return round(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024, 1)


def measure(path: Path) -> dict[str, float]:
    figures = {"file_mib": round(path.stat().st_size / 2**20, 1), "imports_rss_mib": peak_mib()}
    for name, read in {
        "digest": lambda: media.digest(path),
        "frames": lambda: media.frames(path, 12, 256),
        "samples": lambda: media.samples(path, 16_000, SECONDS),
    }.items():
        start = time.perf_counter()
        read()
        figures[f"{name}_seconds"] = round(time.perf_counter() - start, 3)
    return figures | {"peak_rss_mib": peak_mib()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, nargs="?", help="measure this file alone")
    if video := parser.parse_args().video:
        print(json.dumps(measure(video)))
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.mp4") for name in ("ten_seconds", "one_hour")}
        write_short(paths["ten_seconds"])
        write_repeated(paths["ten_seconds"], paths["one_hour"], 3600 // SECONDS)
        figures = {
            name: json.loads(subprocess.check_output([sys.executable, __file__, path]))
            for name, path in paths.items()
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
