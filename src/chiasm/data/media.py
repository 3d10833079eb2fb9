"""The one decoder of video and sound, and the content digest that names such a file in caches and splits."""

from __future__ import annotations

import hashlib
import io
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, dropwhile, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from chiasm.errors import DataError, first_line

if TYPE_CHECKING:  # Most runs have no video or sound, and need not load FFmpeg.
    from av import Packet, VideoFrame
    from av.container import InputContainer

Media = Path | bytes

MAX_PIXELS = 40_000_000  # 8K fits.
MAX_FILE_BYTES = 64 << 30
MIN_RATE, MAX_RATE = 1_000, 1_000_000
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".ogv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
)
AUDIO_SUFFIXES = frozenset(
    {".wav", ".mp3", ".m4a", ".aac", ".flac", ".ogg", ".oga", ".opus", ".mka", ".wma", ".amr"}
    | {".aif", ".aiff", ".caf", ".au"}
)

# FFmpeg would also follow playlists and scripts to other files and to URLs. None of these formats is one,
# and with no protocol allowed it can read only the file object that we hand it.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,asf,ogg,mpeg,mpegts,mpegvideo,h264,hevc,m4v,ivf,"
    "wav,w64,mp3,aac,ac3,eac3,flac,amr,aiff,caf,au",
    "protocol_whitelist": "none",
}
# Formats in which a seek lands on or before the packet asked for. In the rest, we read on without decoding.
_SEEKABLE = frozenset({"mov", "matroska", "avi"})
# Formats that store frames in decoding order, and not when each is shown. FFmpeg makes their times up,
# so we count frames instead. After a jump into an open group, the count can be a few frames out.
_UNTIMED = frozenset({"avi", "asf", "h264", "hevc"})
_MAX_REORDER = 16  # How many packets late a frame can be, in H.264 and HEVC.
_JUST_AHEAD = 64  # Packets that are passed over sooner than a seek is made.


class NoSound(DataError):
    """The file can be read, but there is nothing in it to hear."""


def describe(media: Media) -> str:
    return str(media) if isinstance(media, Path) else "the video or sound in memory"


def digest(media: Media) -> str:
    """Equal for copies of one file, whatever their names."""
    with _reading(media) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def frames(media: Media, count: int, at_most: int) -> list[Image.Image]:
    """The upright RGB frames on show in the middles of `count` equal spans, or all if there are no more.

    The shorter side is `at_most` long, or less. A header's duration may be absent or wrong, so a first pass
    lists the packets without decoding any. The second decodes from the key frame before each one wanted.
    """
    with _opened(media) as container:
        timeline = _Timeline.of(container)
    wanted = timeline.evenly_spaced(count)
    with _opened(media) as container:
        stream = _video(container)
        aspect = float(stream.sample_aspect_ratio or 1)
        images = [
            _upright_rgb(frame, aspect, at_most)
            for run, packets in timeline.read(container, timeline.runs(wanted))
            for frame in _pick(timeline.decode(stream, run, packets), run.ranks)
        ]
        if not images:
            raise ValueError("none of its frames can be decoded")
    return images


def samples(media: Media, rate: int, seconds: float) -> np.ndarray:
    """The first `seconds` of the sound, or all of it, as the float32 mean of its channels."""
    enough, found, parts = max(round(rate * seconds), 1), 0, []
    with _opened(media) as container:
        if not container.streams.audio:
            raise NoSound(f"{describe(media)} has no sound track")
        stream = _choose(container, container.streams.audio)
        packets = _packets(container, stream)
        if (first := next(packets, None)) is None:
            raise NoSound(f"the sound track of {describe(media)} has no samples")
        for part in _mono(_decoded(stream, chain([first], packets)), rate):
            parts.append(part[: enough - found])
            if (found := found + len(part)) >= enough:
                break
        if not found:
            raise ValueError("its sound track is damaged, or too short to decode")
        if not np.isfinite(sound := np.concatenate(parts)).all():
            raise ValueError("some of its samples are NaN or infinite")
    return sound


@contextmanager
def _reading(media: Media) -> Iterator[io.BytesIO | io.FileIO]:
    """Whatever goes wrong inside is reported with the file's name."""
    try:
        if isinstance(media, Path):
            if not media.is_file():
                raise DataError(f"there is no file at {media}")
            if media.stat().st_size > MAX_FILE_BYTES:
                raise DataError(f"{media} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        with io.FileIO(media) if isinstance(media, Path) else io.BytesIO(media) as file:
            file.name = ""  # Or FFmpeg would guess the format from it, and copies of a file could differ.
            yield file
    except DataError:
        raise
    except Exception as error:  # PyAV signals damage with many types, from EOFError to LookupError.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise DataError(f"cannot read {describe(media)}: {cause}") from None


@contextmanager
def _opened(media: Media) -> Iterator[InputContainer]:
    import av

    with _reading(media) as file:
        if not file.read(1):
            raise ValueError("it is empty")
        file.seek(0)
        try:
            # Opening decodes a little, so the limit must hold already.
            container = av.open(file, "r", options=_OPTIONS | {"max_pixels": str(MAX_PIXELS)})
        except av.FFmpegError:
            raise ValueError("it is not a video or sound in a known format, or it is damaged") from None
        with container:
            if not container.streams:  # Not to be taken for a silent video.
                raise ValueError("it has no tracks, so it is empty or damaged")
            yield container


def _choose(container: InputContainer, streams: Iterable[Any]) -> Any:
    """The track that a player would start with. The others are then not read."""
    from av.stream import Discard, Disposition

    stream = max(streams, key=lambda each: Disposition.default in each.disposition)
    if stream.codec_context is None:
        raise ValueError(f"there is no decoder for its {stream.type} track")
    stream.codec_context.thread_count = 1  # Callers decode several files at once.
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all
    return stream


def _video(container: InputContainer) -> Any:
    from av.stream import Disposition

    moving = [each for each in container.streams.video if Disposition.attached_pic not in each.disposition]
    if not moving:
        raise ValueError("it has no video track")
    stream = _choose(container, moving)
    _check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # The size may change midway.
    return stream


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"its frames have more pixels than the limit of {MAX_PIXELS:,}")


def _packets(container: InputContainer, stream: Any) -> Iterator[Packet]:
    """A file that was cut short ends where it was cut."""
    import av

    with suppress(av.InvalidDataError, av.EOFError):
        yield from (packet for packet in container.demux(stream) if packet.size)


def _decoded(stream: Any, packets: Iterable[Packet]) -> Iterator[Any]:
    """Players pass over a damaged packet, and so do we."""
    import av

    for packet in chain(packets, [None]):  # None draws out the frames that the decoder holds back.
        with suppress(av.InvalidDataError):
            yield from stream.codec_context.decode(packet)


@dataclass
class _Run:
    """Packets to decode in one go, from a key frame on, and the frames to keep of them."""

    start: int
    stop: int
    ranks: list[int]


@dataclass(frozen=True)
class _Timeline:
    """A video's packets. They are numbered in the order stored, and ranked in the order shown."""

    format: str
    times: np.ndarray  # By number.
    ranks: np.ndarray  # By number.
    shown: np.ndarray  # The numbers of those that a player shows, in that order.
    keys: np.ndarray  # The numbers of the key frames.
    places: np.ndarray  # [keys, 2] the time to seek for each, and its offset in the file.

    @classmethod
    def of(cls, container: InputContainer) -> _Timeline:
        stamps, hidden, keys, places = array("d"), array("q"), array("q"), array("q")
        for number, packet in enumerate(_packets(container, _video(container))):
            stamps.append(np.nan if packet.pts is None else packet.pts)
            if packet.is_discard:  # Trimmed away by an edit list, though later frames may refer to it.
                hidden.append(number)
            if packet.is_keyframe:
                keys.append(number)
                places.extend(((packet.pts if packet.dts is None else packet.dts) or 0, packet.pos or 0))
        format, times = container.format.name.partition(",")[0], np.asarray(stamps)
        known = np.flatnonzero(~np.isnan(times))
        numbers = np.arange(len(times))
        times = np.interp(numbers, known, times[known]) if len(known) > 1 else numbers
        if format in _UNTIMED:
            times = np.sort(times)
        order = np.argsort(times, kind="stable")
        # A recording may begin between key frames, with packets that cannot be decoded.
        first = keys[0] if keys else len(order)
        shown = order[(order >= first) & ~np.isin(order, hidden)]
        if not len(shown):
            raise ValueError("its video track has no frames")
        shown = shown[times[shown] >= times[first]]
        return cls(format, times, np.argsort(order), shown, np.asarray(keys), np.reshape(places, (-1, 2)))

    def evenly_spaced(self, count: int) -> list[int]:
        if len(self.shown) <= count:
            return self.shown.tolist()
        times = self.times[self.shown]
        length = times[-1] - times[0] + np.median(np.diff(times))  # The last frame stays for a while too.
        middles = times[0] + length * (2 * np.arange(count) + 1) / (2 * count)
        return self.shown[np.searchsorted(times, middles, "right") - 1].tolist()

    def runs(self, wanted: list[int]) -> list[_Run]:
        runs: list[_Run] = []
        for start, stop, rank in sorted(map(self._needs, wanted)):
            if not runs or start >= runs[-1].stop:
                runs.append(_Run(start, stop, []))
            runs[-1].stop = max(runs[-1].stop, stop)
            runs[-1].ranks.append(rank)
        return runs

    def _needs(self, number: int) -> tuple[int, int, int]:
        key = int(np.searchsorted(self.keys, number, "right")) - 1
        if key and self.ranks[number] < self.ranks[self.keys[key]]:
            key -= 1  # Stored after a key frame but shown before it, so it refers to the group before.
        stop = number + 1 + (_MAX_REORDER if self.format in _UNTIMED else 0)
        return int(self.keys[key]), stop, int(self.ranks[number])

    def read(self, container: InputContainer, runs: list[_Run]) -> Iterator[tuple[_Run, Iterator[Packet]]]:
        stream, at = _video(container), 0
        packets = _packets(container, stream)
        for run in runs:
            if self.format in _SEEKABLE and run.start - at > _JUST_AHEAD:
                time, offset = self.places[np.searchsorted(self.keys, run.start)].tolist()
                container.seek(time, stream=stream)
                packets, at = _from_offset(_packets(container, stream), offset), run.start
            yield run, (part := islice(packets, run.start - at, run.stop - at))
            deque(part, 0)  # The decoder may not have needed them all.
            at = run.stop

    def decode(self, stream: Any, run: _Run, packets: Iterator[Packet]) -> Iterator[tuple[int, VideoFrame]]:
        """Frames in the order shown, with their ranks."""
        stream.codec_context.flush_buffers()
        if self.format in _UNTIMED:
            return enumerate(_decoded(stream, packets), run.start)
        return ((frame.pts, frame) for frame in _decoded(stream, self._ranked(packets, run.start)))

    def _ranked(self, packets: Iterator[Packet], start: int) -> Iterator[Packet]:
        for number, packet in enumerate(packets, start):
            packet.pts = int(self.ranks[number])  # The decoder hands it on to the packet's frame.
            yield packet


def _from_offset(packets: Iterator[Packet], offset: int) -> Iterator[Packet]:
    return dropwhile(lambda packet: (packet.pos or 0) < offset, packets)


def _pick(decoded: Iterator[tuple[int, VideoFrame]], ranks: list[int]) -> Iterator[VideoFrame]:
    """Where a packet gave no frame, the next frame stands in, or else the last."""
    left, frame, used = sorted(ranks, reverse=True), None, False
    for rank, frame in decoded:
        used = left[-1] <= rank
        while left and left[-1] <= rank:
            left.pop()
            yield frame
        if not left:
            return
    if frame is not None and not used:
        yield frame


def _upright_rgb(frame: VideoFrame, aspect: float, at_most: int) -> Image.Image:
    scale = min(at_most / min(frame.width * aspect, frame.height), 1)
    width, height = max(round(frame.width * aspect * scale), 1), max(round(frame.height * scale), 1)
    _check_size(width, height)
    scaled = frame.reformat(width, height, "rgb24", interpolation="AREA", threads=1)
    image = Image.fromarray(scaled.to_ndarray())
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # The pixel at (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    image = ImageOps.mirror(image) if a < 0 else image
    return ImageOps.flip(image) if d < 0 else image


def _mono(decoded: Iterator[Any], rate: int) -> Iterator[np.ndarray]:
    import av

    # A broadcast may change its rate or channels midway, and a resampler serves one kind of frame.
    for (own_rate, *_), alike in groupby(decoded, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        if not MIN_RATE <= own_rate <= MAX_RATE:
            raise ValueError(f"its sample rate of {own_rate:,} Hz is not from {MIN_RATE:,} to {MAX_RATE:,}")
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(alike, [None]):
            for part in resampler.resample(frame):
                # FFmpeg's own mix is louder the more channels there are, and knows only named layouts.
                with np.errstate(all="ignore"):
                    mean = part.to_ndarray().reshape(part.samples, -1).mean(1)
                yield mean
