import hashlib
import io
import struct
import wave
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from chiasm.data import media
from chiasm.errors import DataError

# Four flat quarters, each of another shade: any turn or flip shows.
UPRIGHT = np.kron([[30, 100], [170, 240]], np.ones((16, 24))).astype(np.uint8)
BITS = 2 ** np.arange(12)
H264 = {"codec": "libx264", "options": {"x264-params": "keyint=25:scenecut=0:bframes=3:b-adapt=0"}}
OPEN_GOP = {"codec": "libx264", "options": {"x264-params": H264["options"]["x264-params"] + ":open-gop=1"}}


class Pipe:
    """A muxer cannot go back in it to write a duration or an index."""

    def __init__(self, file):
        self.write = file.write


def numbered(number):
    return np.kron([(number & BITS > 0) * 255], np.ones((16, 8))).astype(np.uint8)


def numbers(images):
    return [int((np.asarray(image)[8, 4::8, 0] > 127) @ BITS) for image in images]


def middles(total, count):
    return [total * (2 * span + 1) // (2 * count) for span in range(count)]


def video(pictures, format="mp4", codec="mpeg4", options=None, times=None, rate=25, piped=False, **more):
    """`pictures` is a list, or how many numbered ones. `times` are in frames at `rate`."""
    pictures = [numbered(n) for n in range(pictures)] if isinstance(pictures, int) else pictures
    content = io.BytesIO()
    with av.open(
        Pipe(content) if piped else content, "w", format, container_options=more.get("muxer")
    ) as out:
        stream = out.add_stream(codec, rate, options)
        context = stream.codec_context
        (context.height, context.width), context.thread_count = pictures[0].shape[:2], 1
        more.get("prepare", lambda stream: None)(stream)
        track = out.add_stream("pcm_s16le", 8000, layout="mono") if "sound" in more else None
        if track and len(more["sound"]):
            out.mux(track.encode(sound_frame(more["sound"], 8000, "mono")) + track.encode())
        for time, picture in zip(times or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "gray" if picture.ndim == 2 else "rgb24")
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return content.getvalue()


def header_first(content, path):
    """As an MP4 on the web has it."""
    with av.open(io.BytesIO(content)) as source, av.open(path, "w", options={"movflags": "faststart"}) as out:
        stream = out.add_stream_from_template(source.streams[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                out.mux(packet)
    return path.read_bytes()


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def sound_frame(values, rate, layout):
    channels = np.repeat(values, av.AudioLayout(layout).nb_channels).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(channels[None], "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    return frame


def sound(values, rate=16_000, layout="mono", format="wav", codec="pcm_s16le", cover=False):
    with av.open(content := io.BytesIO(), "w", format) as out:
        stream = out.add_stream(codec, rate, layout=layout)
        if cover:
            art = out.add_stream("png")
            art.codec_context.width, art.codec_context.height, art.codec_context.pix_fmt = 48, 32, "gray"
            art.disposition = av.stream.Disposition.attached_pic
            out.mux(art.encode(av.VideoFrame.from_ndarray(UPRIGHT, "gray")) + art.encode())
        out.mux(stream.encode(sound_frame(values, rate, layout)) + stream.encode())
    return content.getvalue()


def plain_wav(values, rate, channels=1):
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(values * 32_767, channels).astype(np.int16).tobytes())
    return content.getvalue()


@pytest.fixture
def decoded(monkeypatch):
    """The kind of each frame that a decoder gave."""
    kinds, real = [], media._decoded

    def counting(stream, packets):
        for frame in real(stream, packets):
            kinds.append(stream.type)
            yield frame

    monkeypatch.setattr(media, "_decoded", counting)
    return kinds


KINDS = {
    "mp4": H264,
    "open groups": OPEN_GOP,
    "fragmented mp4": H264 | {"piped": True, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "late start": H264 | {"format": "matroska", "times": range(5000, 5400)},
    "streamed webm": {"format": "webm", "codec": "libvpx", "options": {"g": "25"}, "piped": True},
    "avi": H264 | {"format": "avi"},
    "avi without an index": H264 | {"format": "avi", "piped": True},
    "flv": H264 | {"format": "flv"},
    "wmv": {"format": "asf", "codec": "wmv2"},
    "transport stream": OPEN_GOP | {"format": "mpegts", "times": range(5000, 5400)},
    "raw": H264 | {"format": "h264"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_evenly_spaced(kind):
    content = video(400, **KINDS[kind])
    for count in (1, 3, 27):
        assert numbers(media.frames(content, count, 99)) == middles(400, count)
    assert numbers(media.frames(content, 500, 99)) == list(range(400))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_frame_rate_is_spaced_in_time(format):
    content = video(44, format, times=[*range(40), 40, 80, 120, 159], **H264)
    assert numbers(media.frames(content, 4, 99)) == [20, 40, 41, 42]
    assert numbers(media.frames(content, 8, 99)) == [10, 30, 40, 40, 41, 41, 42, 42]


def test_frames_trimmed_by_an_edit_list_are_not_shown():
    assert numbers(media.frames(video(30, times=range(-10, 20), **H264), 99, 99)) == list(range(10, 30))


def test_one_frame():
    assert numbers(media.frames(video([numbered(5)]), 12, 99)) == [5]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_upright(turns, mirrored):
    stored = np.rot90(UPRIGHT[:, ::-1] if mirrored else UPRIGHT, -turns).copy()
    content = video([stored] * 2, prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    (image,) = media.frames(content, 1, 16)
    assert (image.mode, image.size) == ("RGB", (24, 16))
    assert np.abs(np.asarray(image) - UPRIGHT[::2, ::2, None].astype(int)).mean() < 3


def test_pixels_come_out_square():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    content = video([UPRIGHT], prepare=widen)
    assert [media.frames(content, 1, side)[0].size for side in (99, 8)] == [(96, 32), (24, 8)]


@pytest.mark.parametrize(("space", "span"), [("ITU709", "MPEG"), ("ITU709", "JPEG"), ("ITU601", "MPEG")])
def test_colours_follow_the_stated_matrix_and_range(space, span):
    colour = (200, 40, 90)
    frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), colour, np.uint8), "rgb24")
    frame = frame.reformat(format="yuv420p", dst_colorspace=space, dst_color_range=span)
    with av.open(content := io.BytesIO(), "w", "matroska") as out:
        stream = out.add_stream("libvpx-vp9", 25)
        context = stream.codec_context
        context.width = context.height = 32
        context.colorspace, context.color_range = frame.colorspace, frame.color_range
        out.mux(stream.encode(frame) + stream.encode())
    assert media.frames(content.getvalue(), 1, 8)[0].getpixel((4, 4)) == pytest.approx(colour, abs=4)


def test_a_short_clip_is_decoded_at_most_once(decoded):
    content = video(100, options={"g": "100", "sc_threshold": "1000000000"})
    assert numbers(media.frames(content, 12, 99)) == middles(100, 12)
    assert len(decoded) <= 100


def test_little_of_an_hour_is_decoded(decoded):
    content = video(3600, "mov", rate=1, options={"g": "10"}, sound=tone(8000, 120))
    assert numbers(media.frames(content, 12, 99)) == middles(3600, 12)
    assert len(media.samples(content, 16_000, 1)) == 16_000
    assert decoded.count("video") <= 12 * 10
    assert decoded.count("audio") <= 10


@pytest.mark.parametrize("kind", ["mp4", "late start", "avi", "transport stream"])
def test_a_truncated_video_gives_the_frames_it_has(kind, tmp_path):
    content = video(400, **KINDS[kind])
    if kind == "mp4":
        content = header_first(content, tmp_path / "clip.mp4")
    found = numbers(media.frames(content[: len(content) * 2 // 3], 4, 99))
    assert 100 < found[-1] < 320
    assert found == pytest.approx(middles(found[-1] * 8 // 7, 4), abs=4)


def test_a_recording_may_begin_between_key_frames():
    content = video(100, "mpegts", **OPEN_GOP)
    assert numbers(media.frames(content[188 * 10 :], 999, 99)) == list(range(25, 100))


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(media, "MAX_PIXELS", 1000)
    for kind in ("mp4", "streamed webm", "transport stream", "raw"):
        with pytest.raises(DataError, match="limit of 1,000"):
            media.frames(video(400, **KINDS[kind]), 1, 8)


@pytest.mark.parametrize(
    "content",
    [
        sound(tone(8000), 8000, codec="pcm_u8"),
        sound(tone(44_100), 44_100, "stereo", codec="pcm_s24le"),
        sound(tone(48_000), 48_000, "5.1", "flac", "flac"),
        sound(tone(96_000), 96_000, "7.1", codec="pcm_f64le"),
        sound(tone(44_100), 44_100, "stereo", "mp3", "libmp3lame", cover=True),
        sound(tone(48_000), 48_000, "stereo", "mp4", "aac"),
        sound(tone(48_000), 48_000, "mono", "ogg", "libopus"),
        plain_wav(tone(16_000), 16_000),
        plain_wav(tone(22_050), 22_050, channels=11),
        video(12, "mov", sound=tone(8000)),
    ],
    ids=["8 kHz", "44.1 kHz", "5.1", "7.1", "mp3", "aac", "opus", "as asked", "no layout", "video"],
)
def test_sounds_agree(content):
    heard = media.samples(content, 16_000, 0.4)
    assert (heard.dtype, heard.shape) == (np.float32, (6400,))
    assert np.abs(heard - tone(16_000, 0.4)).mean() < 0.02
    assert len(media.samples(content, 16_000, 60)) == pytest.approx(8000, abs=350)


def test_a_sound_may_change_its_rate_midway():
    parts = [
        sound(tone(rate), rate, layout, "adts", "aac")
        for rate, layout in ((48_000, "stereo"), (32_000, "mono"))
    ]
    apart = sum(len(media.samples(part, 16_000, 9)) for part in parts)
    assert len(media.samples(b"".join(parts), 16_000, 9)) == pytest.approx(apart, abs=50)


def test_a_truncated_sound_gives_the_samples_it_has():
    assert len(media.samples(plain_wav(tone(16_000), 16_000)[:-8001], 16_000, 9)) == 3999


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (video(3), "no sound track"),
        (plain_wav(tone(8000, 0), 8000), "has no samples"),
        (video(3, "matroska", sound=[]), "has no samples"),
    ],
    ids=["silent video", "empty wav", "empty track"],
)
def test_no_sound(content, cause):
    with pytest.raises(media.NoSound, match=cause):
        media.samples(content, 16_000, 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (sound(np.full(999, np.nan), codec="pcm_f32le"), "NaN or infinite"),
        (sound(np.full(999, np.inf), 8000, "stereo", codec="pcm_f32le"), "NaN or infinite"),
        (plain_wav(tone(8000), 1), "sample rate of 1 Hz"),
    ],
    ids=["nan", "infinite", "absurd rate"],
)
def test_a_bad_sound_names_its_cause(content, cause):
    with pytest.raises(DataError, match=cause) as caught:
        media.samples(content, 16_000, 1)
    assert not isinstance(caught.value, media.NoSound)


def test_cover_art_is_no_video():
    with pytest.raises(DataError, match="no video track"):
        media.frames(sound(tone(16_000), format="mp3", codec="libmp3lame", cover=True), 1, 8)


def test_tags_need_not_be_utf8():
    title = "商品".encode("gbk")
    tags = b"LIST" + struct.pack("<I", 16) + b"INFOINAM" + struct.pack("<I", 4) + title
    content = plain_wav(tone(16_000), 16_000)
    assert len(media.samples(content[:36] + tags + content[36:], 16_000, 9)) == 8000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"some words " * 99, "known format"),
        (video(30).partition(b"moov")[0], "damaged"),
        (video(30)[:-900], "damaged"),
    ],
    ids=["empty", "text", "mp4 without its header", "mp4 with part of it"],
)
def test_an_unreadable_file_is_named(content, cause, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(content)
    for read in (media.frames, media.samples):
        with pytest.raises(DataError, match=rf"clip\.mp4: .*{cause}"):
            read(path, 8000, 1)


@pytest.mark.parametrize(
    "name", ["商品 视频 1.mov", "wrong.mp3", "wrong.jpg", "none", "%d.png", "concat:a|b"]
)
def test_a_name_is_just_a_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path(name)).write_bytes(content := video(6, "mov", sound=tone(8000)))
    assert numbers(media.frames(path, 2, 99)) == [1, 4]
    assert len(media.samples(path, 8000, 9)) == 4000
    assert media.digest(path) == media.digest(content) == hashlib.sha256(content).hexdigest()[:32]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
    ],
    ids=["playlist", "concat script"],
)
def test_a_file_cannot_name_another(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("other.ts").write_bytes(video(25, "mpegts", **H264))
    Path(name).write_text(text)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(video=0))
    for form in (Path(name), text.encode()):
        with pytest.raises(DataError, match="known format"):
            media.frames(form, 1, 8)


def test_only_regular_files_of_a_sane_size_are_read(tmp_path, monkeypatch):
    for path in (tmp_path, tmp_path / "missing.mp4"):
        with pytest.raises(DataError, match="there is no file"):
            media.digest(path)
    monkeypatch.setattr(media, "MAX_FILE_BYTES", 3)
    (path := tmp_path / "large.mp4").write_bytes(b"four")
    with pytest.raises(DataError, match="larger than the limit"):
        media.digest(path)


def test_threads_agree():
    content = video(200, "mov", sound=tone(8000), **H264)

    def read(_):
        return numbers(media.frames(content, 5, 99)), media.samples(content, 16_000, 1).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(12))) == [read(0)] * 12


def test_real_clips_match_a_whole_decode(shared):
    paths = sorted((shared / "data/msvd_cn/YouTubeClips").glob("*.avi"))
    assert paths
    for path in paths:
        with av.open(path) as container:
            wanted = middles(container.streams.video[0].frames, 3)
            whole = enumerate(container.decode(video=0))
            expected = [media._upright_rgb(frame, 1, 64) for number, frame in whole if number in wanted]
        assert media.frames(path, 3, 64) == expected
        with pytest.raises(media.NoSound):
            media.samples(path, 16_000, 1)


def test_real_recordings_match_the_standard_library(shared):
    paths = sorted((shared / "data/fsdd/recordings").glob("*.wav"))[::10]
    assert paths
    for path in paths:
        with wave.open(str(path)) as file:
            expected = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32_768
        np.testing.assert_array_equal(media.samples(path, 8000, 9), expected)
        assert len(media.samples(path, 16_000, 9)) == 2 * len(expected)
