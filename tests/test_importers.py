"""Each importer reads its real sample, where there is one, and files made in the documented layout."""

import gzip
import json
import pickle
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

import chiasm
from chiasm.data.formats import FORMATS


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


@pytest.fixture
def samples(shared):
    return shared / "reference/samples"


def has(row, **cells):
    """None stands for a cell that the row must lack."""
    assert {name: row.get(name) for name in cells} == cells


def counts(rows, column="split"):
    return Counter(row.get(column) for row in rows.values())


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


def put_vqa(folder, name, ids, answered=True, prefix="v2_", answers_in=""):
    questions = [{"question_id": id, "image_id": 9, "question": "Why?"} for id in ids]
    answers = [{"answer": "no", "raw_answer": "No"}] * 10
    put(folder / f"{prefix}OpenEnded_mscoco_{name}_questions.json", {"questions": questions})
    annotations = [{"question_id": id, "answer_type": "yes/no", "answers": answers} for id in reversed(ids)]
    if answered:
        path = folder / answers_in / f"{prefix}mscoco_{name}_annotations.json"
        return put(path, {"annotations": annotations})


def test_vqa_sample(imported, samples, messages):
    rows = imported("vqa", samples / "vqa_v2")
    has(rows["413918000"], text="What insurance company is a sponsor?", answers=["state farm"] * 10)
    assert rows["413918000"]["image"].endswith("/train2014/COCO_train2014_000000413918.jpg")
    assert counts(rows) == {"train": 40} and "40 of 40 image files are absent" in messages[0]
    assert imported("vqa", samples / "vqa_v2/v2_mscoco_train2014_annotations.json") == rows


def test_vqa_writes_test_dev_once_and_with_no_answers(imported, tmp_path):
    put_vqa(tmp_path / "Questions", "val2014", [1], answers_in="../Annotations")
    put_vqa(tmp_path, "test2015", [2, 3], answered=False)
    put_vqa(tmp_path, "test-dev2015", [3], answered=False)
    photo = put(tmp_path / "images/val2014/COCO_val2014_000000000009.jpg")
    rows = imported("vqa")
    has(rows["1"], image=str(photo.relative_to(tmp_path)), answer_type="yes/no", split="val", subset=None)
    has(rows["2"], answers=None, split="test", subset=None)
    has(rows["3"], answers=None, split="test", subset="test-dev")


def test_okvqa_is_scored_on_val2014(imported, tmp_path):
    put_vqa(tmp_path, "train2014", [1], prefix=""), put_vqa(tmp_path, "val2014", [2], prefix="")
    rows = imported("okvqa")
    has(rows["1"], answers=["no"] * 10, split="train")
    has(rows["2"], image="val2014/COCO_val2014_000000000009.jpg", split="test", subset="val")


def test_gqa_sample(imported, samples):
    rows = imported("gqa", samples / "gqa")
    has(rows["201030459"], answers=["couch"], answer_type="query", split="test", subset="testdev")
    assert len(rows) == 30 and rows["201030459"]["image"].endswith("/images/n54424.jpg")


def test_gqa_hidden_questions_keep_their_zeros(imported, tmp_path):
    file = put(tmp_path / "submission_all_questions.json", {"007": {"question": "Who?", "imageId": "5"}})
    row = {"image": "images/5.jpg", "text": "Who?", "split": "test", "subset": "submission"}
    assert imported("gqa", file) == {"007": row}


KVQA = {"imgPath": "KVQAimgs/3.jpg", "NamedEntities": ["Ada"], "Questions": ["Who?", "When?"]}
KVQA |= {"Answers": ["Ada", 1815], "Type of Question": [["1-hop"]], "split": [3, 1, 1, 2, 1]}


def test_kvqa(imported, tmp_path):
    put(tmp_path / "dataset.json", {"3": KVQA})
    row = imported("kvqa")["3-1"]
    has(row, image="KVQAimgs/3.jpg", text="When?", answers=["1815"], entities=["Ada"], split="test")
    assert row["folds"] == ["test", "train", "train", "val", "train"]


def test_caption_samples(imported, samples):
    rows = imported("karpathy", samples / "karpathy")
    has(rows["2513260012_03d33305cf#1"], text="Black dog chasing brown dog through snow", split="train")
    assert counts(rows) == {"train": 40, "val": 40, "test": 30}
    rows = imported("coco", samples / "coco")
    has(rows["397133#0"], text="A man is in a kitchen making pizzas.", image_id="397133", split="val")
    assert len(rows) == 60 and not any("\n" in row["text"] for row in rows.values())
    has(imported("coco", samples / "nocaps")["0#0"], text="A baby is standing in front of a house.")


def test_nocaps(imported, tmp_path):
    photo = {"id": 0, "file_name": "00ab.jpg", "domain": "out-domain"}
    captions = [{"image_id": 0, "caption": text} for text in ("A tuba.", "A horn.")]
    put(tmp_path / "nocaps_val_4500_captions.json", {"images": [photo], "annotations": captions})
    put(tmp_path / "nocaps_test_image_info.json", {"images": [{"id": 1, "file_name": "00cd.jpg"}]})
    put(tmp_path / "validation/00ab.jpg"), put(tmp_path / "captions_val2014.json")
    rows = imported("nocaps")
    assert list(rows) == ["1#0", "0#0", "0#1"]
    has(rows["0#1"], text="A horn.", image="validation/00ab.jpg", domain="out-domain", split="val")
    has(rows["1#0"], text=None, image="test/00cd.jpg", split="test")


def test_multi30k_sample(imported, samples):
    rows = imported("multi30k", samples / "multi30k")
    assert counts(rows) == {"val": 40, "test": 40}
    row = rows["test_2017_mscoco-1"]
    has(row, text="I cannot see where the green arrow is pointing.", subset="test_2017_mscoco", cs=None)
    assert row["target"] == row["de"] and row["de"].startswith("Ich kann") and row["fr"].startswith("Je ne")
    assert row["image"].endswith("/train2014/COCO_train2014_000000117071.jpg")
    rows = imported("multi30k", samples / "multi30k/task1/raw/val.fr.gz")
    assert counts(rows) == {"val": 40} and all(row["target"] == row["fr"] for row in rows.values())


def test_multi30k_keeps_its_lines_aligned(imported, tmp_path):
    task = tmp_path / "data/task1"
    put(task / "image_splits/train.txt", "1.jpg\r\n2.jpg\r\n3.jpg\r\n")
    put(task / "raw/train.en", "one\u2028dog\n\nthree\n\n")
    put(task / "raw/train.de.gz", gzip.compress("ein\tHund\n@@\nBär".encode()))
    put(tmp_path / "images/3_0af.jpg")
    rows = imported("multi30k")
    said = [(row.get("text"), row["target"]) for row in rows.values()]
    assert said == [("one dog", "ein Hund"), (None, "@@"), ("three", "Bär")]
    has(rows["train-3"], image="images/3_0af.jpg", subset=None)


def test_multi30ks_descriptions_are_captions(imported, tmp_path):
    put(tmp_path / "task2/image_splits/test_2016_images.txt", "7.jpg")
    for name in "1.de", "2.de", "1.en", "2.en":
        put(tmp_path / f"task2/raw/test_2016.{name}", name)
    rows = imported("multi30k", tmp_path / "task2")
    assert list(rows) == ["7#0", "7#1"]
    has(rows["7#1"], text="2.de", en="2.en", target=None, split="test")


def test_karpathy_takes_cocos_folder_from_the_record(imported, tmp_path):
    photo = {"filename": "COCO_val2014_000000000042.jpg", "filepath": "val2014", "cocoid": 42, "imgid": 0}
    put(
        tmp_path / "dataset_coco.json",
        {"images": [photo | {"split": "restval", "sentences": [{"raw": "A"}]}]},
    )
    row = imported("karpathy")["42#0"]
    has(row, image="val2014/COCO_val2014_000000000042.jpg", split="train", subset="restval")


def test_cocos_hidden_photos_get_a_row_each(imported, tmp_path):
    file = put(
        tmp_path / "annotations/image_info_test2014.json", {"images": [{"id": 1, "file_name": "a.jpg"}]}
    )
    assert imported("coco", file) == {"1#0": {"image_id": "1", "image": "test2014/a.jpg", "split": "test"}}


def test_snli_samples(imported, samples, messages):
    rows = imported("snli-ve", samples / "snli_ve")
    row = rows["2248275918.jpg#2r1c"]
    has(row, text="A toddler sleeps outside.", label="contradiction")
    assert len(rows) == 16 and set(row) == {"image", "text", "label", "split"}
    assert counts(imported("snli-ve", samples / "snli_ve/snli_1.0_dev.jsonl")) == {"val": 24}
    assert any("Left out 4 pairs" in line for line in messages)


def test_nlvr2_sample(imported, samples):
    rows = imported("nlvr2", samples / "nlvr2")
    has(rows["dev-850-2-0"], label="True", set="dev-850-0", split="val", subset="dev")
    assert [Path(path).name for path in rows["dev-850-2-0"]["image"]] == [
        f"dev-850-2-img{n}.png" for n in "01"
    ]
    assert len(rows) == 40


def test_nlvr2_finds_training_photos_in_their_bucket(imported, tmp_path):
    put(tmp_path / "data/train.json", {"identifier": "train-1-2-0", "sentence": "A", "directory": 7})
    pair = [f"images/train/7/train-1-2-img{side}.png" for side in "01"]
    put(tmp_path / pair[0]), put(tmp_path / pair[1])
    has(imported("nlvr2")["train-1-2-0"], image=pair, label=None)


def test_nlvr_has_six_pictures_of_a_scene(imported, tmp_path):
    put(tmp_path / "dev/dev.json", {"identifier": "15-2", "sentence": "A", "directory": "3", "label": "true"})
    rows = imported("nlvr")
    has(rows["dev-15-2-5.png"], image="dev/images/3/dev-15-2-5.png", label="true", set="dev-15")
    assert len(rows) == 6


def test_vcr_sample(imported, samples):
    rows = imported("vcr", samples / "vcr")
    assert [row.get("label") for row in rows.values()] == [2, None, None, 3, None]
    has(rows["val-1/answer"], text="Does person 1 live in this house ?", context=None, set="val-1")
    row = rows["val-1/rationale/3"]
    assert row["context"] == "No person 2 does not belong here ."
    assert len(row["boxes"]) == 6 and row["boxes"][0] == [955.74, 52.33, 1551.57, 789.03]
    assert Counter(mention["in"] for mention in row["mentions"]) == {"text": 1, "context": 1, "choice": 5}
    for mention in row["mentions"]:
        text = row["choices"][mention["choice"]] if mention["in"] == "choice" else row[mention["in"]]
        assert text[slice(*mention["span"])] == f"person {mention['box'] + 1}"


VCR = {"annot_id": "train-0", "img_fn": "film/a.jpg", "metadata_fn": "film/a.json", "objects": ["cat", "dog"]}
VCR |= {"question": ["Do", [0, 1], "play", "?"], "answer_choices": [[word] for word in "abcd"]}
VCR |= {"rationale_choices": [[word] for word in "efgh"]}


def test_vcr_trains_on_the_true_answer_and_tests_on_all(imported, tmp_path, messages):
    put(tmp_path / "train.jsonl", [VCR | {"answer_label": 1, "rationale_label": 0}])
    put(tmp_path / "test.jsonl", [VCR | {"annot_id": "test-0", "metadata_fn": "film/none.json"}])
    put(tmp_path / "vcr1images/film/a.json", {"boxes": [[2, 4, 6, 8, 0.9]] * 2, "width": 20, "height": 40})
    put(tmp_path / "vcr1images/film/a.jpg", (10, 10))
    rows = imported("vcr")
    assert counts(rows) == {"train": 2, "test": 5} and counts(rows, "label") == {1: 1, 0: 1, None: 5}
    row = rows["train-0/rationale/1"]
    has(row, text="Do cat 1 and dog 2 play ?", context="b", choices=[*"efgh"], boxes=[[1, 1, 3, 2]] * 2)
    assert [mention["span"] for mention in row["mentions"]] == [[3, 8], [13, 18]]
    assert "1 box files are absent" in messages[0]


def test_visdial_sample(imported, samples):
    rows = imported("visdial", samples / "visdial")
    assert counts(rows) == {"val": 40, "test": 4} and sum("relevance" in row for row in rows.values()) == 4
    first, second = rows["257366-1"], rows["257366-2"]
    has(first, context="2 brown horses standing just outside a barn", label=60)
    assert second["context"] == f"{first['context']}\n{first['text']}? {first['target']}"
    assert second["choices"][32] == second["target"] and second["relevance"][32] == 1
    assert first["image"].endswith("/VisualDialog_val2018/VisualDialog_val2018_000000257366.jpg")
    has(rows["568676-4"], text="what color is the light", label=None, target=None)
    assert len(rows["568676-4"]["choices"]) == 100


def test_refcoco_sample(imported, samples):
    rows = imported("refcoco", samples / "refcoco")
    has(rows["refcoco/29909"], text="left vase", target_boxes=[[0, 237.35, 160.82, 398.16]], split="train")
    assert rows["refcoco/29909"]["image"].endswith("/train2014/COCO_train2014_000000460986.jpg")
    assert counts(rows, "dataset") == {"refcoco": 5, "refcoco+": 6, "refcocog": 4}


REF = {
    "ref_id": 1,
    "ann_id": 2,
    "image_id": 3,
    "split": "testA",
    "sentences": [{"sent_id": 4, "sent": "cat"}],
}
INSTANCES = {
    "images": [{"id": 3, "width": 40, "height": 20}],
    "annotations": [{"id": 2, "bbox": [4, 2, 8, 6]}],
}


@pytest.mark.parametrize(
    ("stored", "orientation", "box"),
    [
        ((10, 10), 1, [1, 1, 3, 4]),
        ((20, 40), 6, [4, 2, 12, 8]),  # Drawn on the upright photo.
        ((40, 20), 6, [12, 4, 18, 12]),  # Drawn on the photo as it is stored.
        ((40, 20), 8, [2, 28, 8, 36]),
    ],
)
def test_boxes_follow_the_photo_on_disk(imported, tmp_path, stored, orientation, box):
    put(tmp_path / "refcoco/refs(unc).p", pickle.dumps([REF], 2))
    put(tmp_path / "refcoco/instances.json", INSTANCES)
    (exif := Image.Exif())[0x0112] = orientation
    photo = put(tmp_path / "images/mscoco/images/train2014/COCO_train2014_000000000003.jpg")
    Image.new("RGB", stored).save(photo, exif=exif)
    has(imported("refcoco")["refcoco/4"], target_boxes=[box], split="test", subset="testA")


def test_a_pickle_is_never_run(imported, tmp_path):
    put(tmp_path / "refs(unc).p", f"cos\nmkdir\n(V{(tmp_path / 'ran').as_posix()}\ntR.".encode())
    with pytest.raises(chiasm.DataError, match=r"os\.mkdir, which is refused"):
        imported("refcoco")
    assert not (tmp_path / "ran").exists()


def test_entities_sample(imported, samples, messages):
    rows = imported("flickr30k-entities", samples / "flickr30k_entities")
    phrases = [row["text"][slice(*row["span"])] for row in rows.values()]
    assert phrases == [
        "Two young guys",
        "Two young , White males",
        "many bushes",
        "Two men",
        "A man",
        "Two friends",
    ]
    has(rows["1000092795#1#1"], type="scene", target_boxes=[[0, 219, 210, 472], [275, 214, 331, 336]])
    assert rows["1000092795#3#0"]["target_boxes"] == [[196, 109, 260, 372]]
    assert "Left out 2 photos" in messages[0]


def test_entities_zipped_with_flickr8ks_names(imported, shared, tmp_path):
    whole = zipfile.ZipFile(shared / "data/flickr30k_entities/annotations.zip")
    with whole, zipfile.ZipFile(tmp_path / "annotations.zip", "w") as part:
        for name in "Sentences/1000268201.txt", "Annotations/1000268201.xml":
            part.writestr(name, whole.read(name))
    put(tmp_path / "val.txt", "1000268201\n")
    row = imported("flickr30k-entities", images=shared / "data/flickr8k/images")["1000268201#0#0"]
    has(row, span=[0, 7], target_boxes=[[4.18, 90.3, 63.91, 202.72]], split="val")
    assert row["image"].endswith("/1000268201_693b08cb0e.jpg")


def test_vrd_sample(imported, samples):
    rows = imported("vrd", samples / "vrd")
    relation = rows["5531467160_2ae2cb76d4_b.jpg"]["relations"][0]
    has(relation, subject="clock", predicate="on", object="post", subject_box=[787, 270, 872, 354])
    assert counts(rows) == {"test": 24} and any(row["relations"] == [] for row in rows.values())


THING = {"category": 0, "bbox": [11, 21, 31, 41]}
VRD = {"annotations_train.json": {"a.jpg": [{"subject": THING, "predicate": 0, "object": THING}]}}
VRD |= {"objects.json": ["cat"], "predicates.json": ["on"]}


def test_a_table_of_sizes_stands_in_for_the_annotations(imported, tmp_path):
    for name, content in VRD.items():
        put(tmp_path / name, content)
    put(tmp_path / "sg_dataset/sg_train_images/a.jpg", (10, 10))
    put(
        tmp_path / "sg_dataset/sizes.csv", "file_name,original_width,original_height\na.jpg,100,50\nb.jpg,,\n"
    )
    assert imported("vrd")["a.jpg"]["relations"][0]["object_box"] == [3, 2, 4, 4]


def test_r2r_sample(imported, samples):
    rows = imported("r2r", samples / "r2r")
    has(rows["4332_0"], text="Walk to the other end of the lobby and wait near the exit.", heading=4.055)
    assert Path(rows["4332_2"]["graph"]).is_file() and len(rows["4332_2"]["path"]) == 4
    has(rows["6539_0"], path=["637126917ec84d1aa32c986159ce2dc9"], scan="pa4otMbVnkk", split="test")
    assert counts(rows, "subset") == {"val_unseen": 45, None: 15}


def test_visual_genome_sample(imported, samples, tmp_path):
    rows = imported("visual-genome", samples / "visual_genome")
    has(rows["1383"], text="shade is along the street", target_boxes=[[194, 372, 376, 481]])
    put(
        tmp_path / "region_descriptions.json",
        (samples / "visual_genome/region_descriptions.json").read_bytes(),
    )
    put(tmp_path / "image_data.json", [{"image_id": 1, "width": 800, "height": 600, "coco_id": 5}])
    put(tmp_path / "VG_100K_2/1.jpg", (80, 60))
    row = imported("visual-genome")["1383"]
    has(row, image="VG_100K_2/1.jpg", target_boxes=[[19.4, 37.2, 37.6, 48.1]], coco_id="5")


@pytest.mark.parametrize("format", ["conceptual-captions", "sbu"])
def test_img2dataset(imported, tmp_path, messages, format):
    fetched = {"key": "000000001", "caption": "a cat", "status": "success", "url": "http://localhost/a"}
    failed = fetched | {"key": "000000000", "status": "failed_to_download"}
    put(tmp_path / "cc_train/00000/000000001.webp"), put(tmp_path / "cc_val/00000/000000001.jpg")
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([fetched, failed]), tmp_path / "cc_train/00000.parquet"
    )
    put(tmp_path / "cc_val/00000/000000001.json", fetched)
    assert imported(format) == {
        "cc_train/000000001": {"image": "cc_train/00000/000000001.webp", "text": "a cat", "split": "train"},
        "cc_val/000000001": {"image": "cc_val/00000/000000001.jpg", "text": "a cat", "split": "val"},
    }
    assert messages[0] == "Left out 1 photos that img2dataset could not download."
    assert list(imported(format, tmp_path / "cc_train/00000.parquet")) == ["000000001"]


def test_a_list_of_urls_points_to_img2dataset(imported, samples):
    with pytest.raises(chiasm.DataError, match="img2dataset --output_format files"):
        imported("conceptual-captions", samples / "conceptual_captions/Validation_GCC-1.1.0-Validation.tsv")


@pytest.mark.parametrize(
    ("format", "source", "splits", "id", "cells"),
    [
        ("vqa", "coco/vqa", {"train": 2148}, "25006", {"text": "What is the giraffe standing behind?"}),
        ("okvqa", "coco/okvqa", {"test": 124}, "89815", {"answers": ["rough"] * 10}),
        ("visdial", "coco/visdial", {"train": 4120}, "94-1", {"target": "yellow", "choices": None}),
        (
            "multi30k",
            "multi30k/task1/raw/val.de.gz",
            {"val": 233},
            "val-2",
            {"target": "Ein brauner Hund rennt dem schwarzen Hund hinterher."},
        ),
        ("coco", "coco/annotations", {"val": 330}, "16228#0", {"image_id": "16228"}),
        ("karpathy", "coco/annotations", {"test": 210}, "1146#0", {"image_id": "1146"}),
        ("coco", "coco_original", {"train": 270, "val": 230}, "493652#0", {"split": "train"}),
        ("snli-ve", "esnlive", {"val": 3149, "test": 3904}, "1131804997.jpg#1r2e", {"label": "entailment"}),
        ("nlvr", "nlvr", {"val": 989, "test": 304}, "dev-1572-0-0.png", {"label": "true"}),
        ("r2r", "r2r", {"train": 2545, "val": 837}, "711_0", {"subset": "val_seen"}),
        (
            "refcoco",
            "coco/refcoco",
            {"val": 1475, "test": 1844},
            "refcoco+/testA/0",
            {"target_boxes": [[129.35, 16.68, 197.67, 187.54]]},
        ),
    ],
)
def test_real_copies_find_all_their_photos(imported, shared, messages, format, source, splits, id, cells):
    images = shared / "data/flickr8k/images" if format in ("snli-ve", "multi30k") else None
    rows = imported(format, shared / "data" / source, images)
    has(rows[id], **cells)
    assert counts(rows) == splits and not any("absent" in line for line in messages)


QUESTIONS = {
    "v2_OpenEnded_mscoco_val2014_questions.json": {
        "questions": [{"question_id": 1, "image_id": 2, "question": "?"}]
    }
}
ANSWERS = "v2_mscoco_val2014_annotations.json"
DIALOG = {"image_id": 1, "caption": "", "dialog": [{"question": -1}]}


@pytest.mark.parametrize(
    ("format", "files", "message"),
    [
        ("vqa", QUESTIONS, f"{ANSWERS}: No such file"),
        ("vqa", QUESTIONS | {ANSWERS: '{"annotations": ['}, f"{ANSWERS}: it is not valid JSON"),
        (
            "vqa",
            QUESTIONS | {ANSWERS: {"annotations": [{"question_id": 1}]}},
            "annotations[0].answers: it is missing",
        ),
        ("vqa", QUESTIONS | {ANSWERS: {"annotations": []}}, "there is no annotation for question 1"),
        (
            "kvqa",
            {"dataset.json": {"3": KVQA | {"Answers": []}}},
            "json, 3: it has 2 questions but 0 answers",
        ),
        ("vcr", {"val.jsonl": [VCR, VCR | {"objects": []}]}, "val.jsonl, line 2: there is no object 0"),
        (
            "nlvr2",
            {"dev.json": {"identifier": "1-0", "sentence": ""}},
            "line 1, identifier: string should match",
        ),
        (
            "snli-ve",
            {"esnlive_dev.csv": "pairID,hypothesis,gold_label\na,b,maybe"},
            "line 2, gold_label: input should be",
        ),
        ("vrd", VRD | {"predicates.json": []}, "train.json, a.jpg: there is no predicate 0"),
        (
            "visdial",
            {
                "visdial_1.0_val.json": {
                    "split": "val2018",
                    "data": {"questions": ["a"], "answers": [], "dialogs": [DIALOG]},
                }
            },
            "dialogs[0]: there is no question -1",
        ),
        (
            "refcoco",
            {"refs(unc).p": pickle.dumps([REF | {"ann_id": 9}]), "instances.json": INSTANCES},
            "ref 1: there is no annotation",
        ),
        (
            "flickr30k-entities",
            {"Sentences/1.txt": "", "Annotations/1.xml": "<a>"},
            "1.xml: no element found",
        ),
        (
            "flickr30k-entities",
            {"Sentences/1.txt": "[/EN#1/x a", "Annotations/1.xml": "<a/>"},
            "1.txt, line 1: a phrase",
        ),
        ("karpathy", {"dataset_coco.json": "", "dataset_flickr8k.json": ""}, "Name one file"),
        ("coco", {"captions_val2014.json": "", "captions_train2017.json": ""}, "Name one file"),
        (
            "m5product",
            {"id_label.json": PRODUCTS, "train.txt": "1", "test.txt": "1"},
            "1 is also in a test list",
        ),
        ("sbu", {"00000.tar": ""}, "unpack it"),
        ("sbu", {"00000.parquet": "half"}, "00000.parquet: "),
        ("multi30k", {"raw/val.de": "a"}, "val.txt: No such file"),
        ("multi30k", {"raw/val.de": "a", "image_splits/val.txt": "1.jpg\n2.jpg"}, "val.de has 1 lines"),
        ("multi30k", {"raw/val.de.gz": gzip.compress(b"a")[:-9], "image_splits/val.txt": "1.jpg"}, "de.gz: "),
        ("r2r", {"R2R_train.json": []}, "holds no r2r examples"),
    ],
)
def test_a_fault_names_its_file_record_and_cause(cli, tmp_path, format, files, message):
    for name, content in files.items():
        put(tmp_path / name, content)
    outcome = cli("import", format, tmp_path, "-o", tmp_path / "rows.jsonl")
    assert outcome.code == 2 and message in outcome.err and not (tmp_path / "rows.jsonl").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_the_wrong_source_is_a_data_error(imported, tmp_path, format):
    contents = ["", "null", "[1]", '{"a": {"b": 1}}', b"\xff\x00"]
    for source in tmp_path, *(put(tmp_path / f"{n}/val2014.json", each) for n, each in enumerate(contents)):
        with pytest.raises(chiasm.DataError):
            imported(format, source)


def test_the_docs_name_every_format():
    page = (Path(__file__).parents[1] / "docs/datasets.md").read_text(encoding="utf-8")
    assert all(f"`{format}`" in page for format in FORMATS)


def test_importing_needs_no_torch():
    code = "import sys, chiasm.cli, chiasm.data.formats; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
