import json

import numpy as np
import pytest

from chiasm.data import media, photos
from chiasm.data.products import PRIVATE_TRAITS, write_products
from chiasm.data.scenes import COLOURS

FILES = ("image", "video", "audio")


def read(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [row | {column: (path.parent / row[column]).read_bytes() for column in FILES} for row in rows]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return read(write_products(tmp_path_factory.mktemp("products"), 40))


def test_a_product_depends_only_on_the_seed_and_its_number(rows, tmp_path):
    assert read(write_products(tmp_path / "fewer", 3)) == rows[:3]
    assert read(write_products(tmp_path / "other", 3, seed=1)) != rows[:3]


def test_no_two_are_alike(rows):
    for column in ("id", "text", "table", *FILES):
        assert len({repr(row[column]) for row in rows}) == len(rows)
    assert [row["split"] for row in rows[:10]] == ["train"] * 8 + ["val", "test"]


def test_each_modality_shows_its_own_trait(rows):
    for row in rows:
        clip = [np.asarray(frame).min(2) < 150 for frame in media.frames(row["video"], 8, 8)]
        first, last = (np.nonzero(frame)[1].mean() for frame in (clip[0], clip[-1]))
        early, late = np.abs(media.samples(row["audio"], 16_000, 1)).reshape(2, -1).mean(1)
        seen = {
            "audience": "kids" if "for kids" in row["text"] else "adults",
            "material": row["table"]["material"],
            "backdrop": "framed" if max(photos.decode(row["image"]).getpixel((2, 2))) < 128 else "plain",
            "motion": "right" if last > first else "left",
            "loudness": "swells" if late > early else "fades",
        }
        assert seen == {trait: row[trait] for trait in PRIVATE_TRAITS}
        assert row["label"] == "-".join(seen.values())


def test_all_show_the_colour(rows):
    pitches = {}
    for row in rows:
        assert f"{row['colour']} {row['shape']}" in row["text"]
        assert row["table"]["colour"] == row["colour"]
        for image in (photos.decode(row["image"]), *media.frames(row["video"], 1, 64)):
            middle = image.getpixel((image.width // 2, image.height // 2))
            assert middle == pytest.approx(COLOURS[row["colour"]], abs=12)
        spectrum = np.abs(np.fft.rfft(media.samples(row["audio"], 16_000, 1)))
        pitch = np.argmax(spectrum > spectrum.max() / 2)
        assert pitch == pytest.approx(pitches.setdefault(row["colour"], pitch), rel=0.05)
