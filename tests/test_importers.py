"""Each importer reads its real sample, where there is one, and files made in the documented layout."""

import json

import pyarrow.parquet
import pytest
from PIL import Image

import chiasm


def put(path, content=""):
    """A (width, height) makes a photo; a list in a .jsonl file, its lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, tuple):
        Image.new("RGB", content).save(path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".jsonl" and isinstance(content, list):
        path.write_text("".join(json.dumps(line) + "\n" for line in content))
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


@pytest.fixture
def imported(tmp_path):
    """Rows by id, having checked what holds for every importer."""

    def run(format, source=tmp_path, images=None):
        count = chiasm.import_dataset(format, source, tmp_path / "rows.jsonl", images)
        rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_bytes().splitlines()))
        if count < 500:
            chiasm.import_dataset(format, source, tmp_path / "rows.parquet", images)
            stored = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
            assert [{name: cell for name, cell in row.items() if cell is not None} for row in stored] == rows
        assert all(
            row.pop("benchmark") == format and row["split"] in ("train", "val", "test") for row in rows
        )
        by_id = {row.pop("id"): row for row in rows}
        assert len(by_id) == count and all(isinstance(id, str) for id in by_id)
        return by_id

    return run


PRODUCTS = {
    "1": {
        "title": "红色杯子",
        "pv": "颜色#:#红#;#材质#:#瓷",
        "label": "杯子",
        "url": "http://localhost/1.jpg",
    },
    "2": {"title": "cap", "pv": "", "label": 7},
}


def test_m5product(imported, tmp_path):
    put(tmp_path / "subset_v2_id_label.json", PRODUCTS)
    put(tmp_path / "train_id.txt", "1\n"), put(tmp_path / "test_id_list.json", [2])
    for name in "images/1.png", "videos/1.mp4", "video_feature/1.npy", "video_feature/2.npy", "audios/1.mp3":
        put(tmp_path / name)
    assert imported("m5product") == {
        "1": {"text": "红色杯子", "table": "颜色#:#红#;#材质#:#瓷", "label": "杯子", "split": "train"}
        | {"image": "images/1.png", "video": "videos/1.mp4", "audio": "audios/1.mp3"},
        "2": {"text": "cap", "label": "7", "video": "video_feature/2.npy", "split": "test"},
    }


def test_m5product_as_its_web_page_spells_it_and_with_only_stored_features(imported, tmp_path):
    product = {
        "item_id": 5,
        "caption": "cap",
        "tabular": "a#:#b",
        "label": "hat",
        "image": "http://localhost/5",
    }
    file, row = put(tmp_path / "a.json", [product]), {"text": "cap", "table": "a#:#b", "label": "hat"}
    assert imported("m5product", file) == {"5": row | {"split": "train"}}
    assert imported("m5product", file, tmp_path / "none")["5"]["image"] == "none/5.jpg"
