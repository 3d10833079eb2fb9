"""Generated products, each with a title, a table, a photo, a clip and a sound. For tests and benchmarks.

All five show the product's colour and shape, so they can be matched to each other. Each also shows one trait
that the other four do not, and the label joins those: a model that lacks k of them is right once in 2^k.
"""

import wave
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from chiasm.data.output import write_rows
from chiasm.data.scenes import COLOURS, SHAPES, SIDE, any_of, draw_shape, split_of

# In the title, the table, the photo, the clip and the sound.
PRIVATE_TRAITS = {
    "audience": ("kids", "adults"),
    "material": ("wood", "metal"),
    "backdrop": ("plain", "framed"),
    "motion": ("left", "right"),
    "loudness": ("swells", "fades"),
}
CLIP_SIDE, CLIP_FRAMES = 64, 8
SOUND_RATE, SOUND_SECONDS = 16_000, 0.6

_BRANDS = ("acme", "nova", "orbit", "summit", "harbour", "maple", "atlas", "comet")
_NOUNS = ("toy", "ornament", "puzzle", "lamp", "magnet", "coaster")
_ORIGINS = ("china", "italy", "japan", "kenya", "peru")
# In Hz. No ratio of two is a whole number, so one colour's overtone is not another's pitch.
_PITCHES = dict(zip(COLOURS, (300, 390, 505, 660, 855, 1110), strict=True))
_HARMONICS = dict(zip(SHAPES, ((1,), (1, 3, 5), (1, 2), (1, 2, 3, 4, 5, 6)), strict=True))


def write_products(folder: Path, count: int, seed: int = 0) -> Path:
    """`images/`, `videos/`, `sounds/` and a table over them. A tenth are for val, and a tenth for test."""
    for name in ("images", "videos", "sounds"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rows = [_write_product(folder, number, np.random.default_rng([seed, number])) for number in range(count)]
    write_rows(path := folder / "products.jsonl", rows)
    return path


def _write_product(folder: Path, number: int, rng: np.random.Generator) -> dict[str, Any]:
    colour, shape = any_of(tuple(COLOURS), rng), any_of(SHAPES, rng)
    private = {trait: any_of(values, rng) for trait, values in PRIVATE_TRAITS.items()}
    image, video, audio = f"images/{number:05}.png", f"videos/{number:05}.mp4", f"sounds/{number:05}.wav"
    _photo(colour, shape, private["backdrop"], rng).save(folder / image, compress_level=1)
    _save_clip(folder / video, _clip(colour, shape, private["motion"], rng))
    _save_sound(folder / audio, _sound(colour, shape, private["loudness"], rng))
    # The title and the table share no brand or number, which would match them without the colour and shape.
    title = f"{any_of(_BRANDS, rng)} {colour} {shape} {any_of(_NOUNS, rng)} for {private['audience']}"
    table = {
        "colour": colour,
        "shape": shape,
        "material": private["material"],
        "origin": any_of(_ORIGINS, rng),
    }
    return {
        "id": f"p{number:05}",
        "text": f"{title} no {number}",
        "table": table | {"serial": str(_scrambled(number))},
        "image": image,
        "video": video,
        "audio": audio,
        "label": "-".join(private.values()),
        "split": split_of(number),
        "colour": colour,
        "shape": shape,
    } | private


def _scrambled(number: int) -> int:
    """One to one, as the modulus is prime."""
    block, rest = divmod(number, 99_991)
    return block * 99_991 + (rest + 1) * 48_271 % 99_991


def _backdrop(side: int, rng: np.random.Generator) -> Image.Image:
    return Image.new("RGB", (side, side), tuple(rng.integers(235, 256, 3).tolist()))


def _photo(colour: str, shape: str, backdrop: str, rng: np.random.Generator) -> Image.Image:
    image = _backdrop(SIDE, rng)
    if backdrop == "framed":
        ImageDraw.Draw(image).rectangle((0, 0, SIDE - 1, SIDE - 1), outline=(70, 60, 50), width=8)
    size = int(rng.integers(56, 65))
    x, y = ((SIDE - size) // 2 + rng.integers(-3, 4, 2)).tolist()
    draw_shape(image, colour, shape, (x, y, x + size, y + size))
    pixels = np.array(image)
    pixels[-2:] -= rng.integers(0, 4, pixels[-2:].shape, np.uint8)  # Grain, lest two photos be equal.
    return Image.fromarray(pixels)


def _clip(colour: str, shape: str, motion: str, rng: np.random.Generator) -> list[Image.Image]:
    """Either motion has the same frames, so only their order tells."""
    backdrop, size = _backdrop(CLIP_SIDE, rng), int(rng.integers(38, 43))
    y = (CLIP_SIDE - size) // 2 + int(rng.integers(-2, 3))
    clip = []
    for x in np.linspace(1, CLIP_SIDE - size - 1, CLIP_FRAMES) + rng.uniform(-1, 1, CLIP_FRAMES):
        clip.append(frame := backdrop.copy())
        draw_shape(frame, colour, shape, (round(x), y, round(x) + size, y + size))
    return clip if motion == "right" else clip[::-1]


def _sound(colour: str, shape: str, loudness: str, rng: np.random.Generator) -> np.ndarray:
    """The colour is the pitch, and the shape is the timbre."""
    length = round(SOUND_RATE * SOUND_SECONDS)
    pitch = _PITCHES[colour] * rng.uniform(0.985, 1.015)
    phase = np.arange(length, dtype=np.float32) * (2 * np.pi * pitch / SOUND_RATE)
    tone = np.mean([np.sin(each * phase + rng.uniform(0, 2 * np.pi)) for each in _HARMONICS[shape]], 0)
    swell = np.geomspace(0.05, 1, length) * rng.uniform(0.5, 0.9)
    return tone * (swell if loudness == "swells" else swell[::-1]) + rng.normal(0, 0.001, length)


def _save_clip(path: Path, clip: list[Image.Image]) -> None:
    import av

    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        # Every build of FFmpeg has this encoder, and it starts far sooner than x264.
        stream = container.add_stream("mpeg4", CLIP_FRAMES, {"qmin": "2", "qmax": "2"})
        codec = stream.codec_context
        codec.width, codec.height, codec.thread_count = CLIP_SIDE, CLIP_SIDE, 1
        for image in clip:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")))
        container.mux(stream.encode())


def _save_sound(path: Path, sound: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SOUND_RATE, len(sound), "NONE", ""))
        file.writeframes(np.rint(sound * 32_767).astype(np.int16).tobytes())
