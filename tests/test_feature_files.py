import json
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import feature_files as ff
import numpy as np
import pytest

from chiasm.data.features import FeatureFiles, open_features, photo_key, rows
from chiasm.data.features.pickles import unpickle
from chiasm.errors import DataError

PHOTOS = {
    "COCO_val2014_000000000042": ff.random_photo(0, regions=3),
    "7": ff.random_photo(1, regions=1),
    "dev-850-0-img0": ff.random_photo(2, regions=4),
}
OSCAR, MMF = {"bottom-up", "vinvl"}, {"detectron", "resnext-152"}
# The extractors of each layout, and what it holds besides features, boxes and sizes.
LAYOUTS = {
    "bottom_up": ({"bottom-up"}, None),
    "lxmert": ({"bottom-up"}, "classes"),
    "oscar": (OSCAR, "tags"),
    "oscar_retrieval": (OSCAR, "tags"),
    "oscar_detections": (OSCAR, "tags"),
    "vilbert": ({"bottom-up"}, None),
    "vilbert_arrays": ({"resnext-152"}, None),
    "mmf": (MMF, "classes"),
    "mmf_dicts": (MMF, "classes"),
    "mmf_vinvl": ({"vinvl"}, None),
    "mmf_lmdb": (MMF, "classes"),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def samples():
    folder = Path(os.environ.get("CHIASM_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("no shared files; set CHIASM_SHARED")
    return folder / "reference" / "samples"


def write(layout, folder, photos=PHOTOS):
    if "vilbert" in layout or "lmdb" in layout:
        pytest.importorskip("lmdb")
    return getattr(ff, f"write_{layout}")(folder, photos)


def assert_same(found, photo):
    np.testing.assert_array_equal(found.features, photo.features, strict=True)
    np.testing.assert_allclose(found.boxes, photo.boxes, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("val2014/COCO_val2014_000000000042.jpg", "42"),
        ("C:\\coco\\000000000042.JPG", "42"),
        ("42.npy", "42"),
        ("42.jpg.npy", "42"),
        ("000000000000", "0"),
        ("007.png", "007"),
        ("n54424", "n54424"),
        ("scan.v2", "scan.v2"),
    ],
)
def test_photo_key(name, key):
    assert photo_key(name) == photo_key(key) == key


def test_real_lxmert_rows(samples):
    files = FeatureFiles([samples / "features_lxmert" / "train2014_obj36.tsv"])
    assert (files.width, files.has_boxes, files.extractors) == (2048, True, {"bottom-up"})
    for key, size, total in [("132417", (500, 333), 39949.25), ("573195", (640, 428), 61621.63)]:
        photo = files[key]
        assert photo.size == size
        assert photo.features.shape == (36, 2048)
        assert photo.features.sum() == pytest.approx(total, abs=0.05)
        # With height and width swapped, one axis would be clipped and the other would fall short.
        assert ((photo.boxes[:, 2:].max(0) > 0.99) & (photo.boxes[:, 2:].max(0) < 1)).all()
        assert photo.classes.shape == (36, 1601)
        assert (photo.classes[:, 1:].sum(1) == 1).all()


def test_real_label_and_size_rows(samples, tmp_path):
    keys = ["000000522418", "000000184613", "000000391895"]
    path = ff.write_oscar(tmp_path, dict.fromkeys(keys, PHOTOS["7"]))
    for file in (samples / "features_tsv_lineidx").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    photo = FeatureFiles([path])["184613"]
    assert (photo.size, photo.tags) == ((500, 336), ("Dog", "Cat"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_photos(layout, tmp_path):
    extractors, extra = LAYOUTS[layout]
    files = FeatureFiles([write(layout, tmp_path)])
    assert (files.width, files.has_boxes, files.extractors) == (16, True, extractors)
    names = list(PHOTOS) * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(files.__getitem__, map(photo_key, names)))
    for name, found in zip(names, results, strict=True):
        photo = PHOTOS[name]
        assert photo_key(name) in files
        assert_same(found, photo)
        assert type(found.features) is np.ndarray and found.features.flags.writeable
        assert found.size == photo.size
        assert found.tags == (photo.tags if extra == "tags" else ())
        classes = photo.classes if extra == "classes" else photo.classes[:, :0]
        np.testing.assert_array_equal(found.classes, classes, strict=True)
    assert "8" not in files
    with pytest.raises(DataError, match="no features for '8' in"):
        files["8"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_spoils_only_its_own_photo(layout, tmp_path):
    bad = replace(PHOTOS["7"], features=np.full((1, 16), np.nan, np.float32))
    path = write(layout, tmp_path, {"1": bad, "7": PHOTOS["7"]})
    files = FeatureFiles([path])
    assert_same(files["7"], PHOTOS["7"])
    with pytest.raises(DataError, match=f"'1' in .*{path.name}: its features hold NaN"):
        files["1"]


def test_oscar_finds_its_other_files(tmp_path):
    ff.write_oscar(tmp_path / "a", PHOTOS)
    ff.write_oscar_retrieval(tmp_path / "b", PHOTOS)
    for path in (tmp_path / "a" / "train.feature.tsv", tmp_path / "b"):
        photo = FeatureFiles([path])["7"]
        assert (photo.tags, photo.size) == (PHOTOS["7"].tags, PHOTOS["7"].size)
    (tmp_path / "a" / "train.label.tsv").unlink()
    assert FeatureFiles([tmp_path / "a" / "train.feature.tsv"])["7"].tags == ()
    with pytest.raises(DataError, match=r"train\.label\.tsv, which does not exist"):
        FeatureFiles([tmp_path / "a" / "train.yaml"])


def test_oscar_rows_must_end_in_boxes(tmp_path):
    path = ff.write_rows(tmp_path / "features.tsv", [("1", 3, ff.encode(ff.random_photo(0).features))])
    with pytest.raises(DataError, match="do not end in the six"):
        FeatureFiles([path])


def test_detections_without_sizes_have_no_boxes(tmp_path):
    found = [{"rect": [0, 0, 9, 9], "class": "dog", "feature": ff.encode([1, 2])}]
    files = FeatureFiles([ff.write_rows(tmp_path / "out.tsv", [("1", "[]"), ("2", json.dumps(found))])])
    assert (files.width, files.has_boxes, files["2"].tags) == (2, False, ("dog",))
    with pytest.raises(DataError, match="no regions"):
        files["1"]


def test_mmf_without_info(tmp_path):
    files = FeatureFiles([ff.write_mmf(tmp_path, {"val/7": replace(PHOTOS["7"], boxes=None)})])
    assert (files.has_boxes, files["7"].boxes, files["7"].size) == (False, None, None)
    photo = ff.random_photo(0, width=2048)
    folder = ff.write_mmf_vinvl(tmp_path, {"1": photo})
    (folder / "1_info.npy").unlink()
    files = FeatureFiles([folder])
    assert files.extractors == {"vinvl"}
    assert_same(files["1"], photo)


def test_mmf_keeps_only_num_boxes(tmp_path):
    photo = ff.random_photo(0, regions=4)
    folder = ff.write_mmf(tmp_path, {"1": photo, "2": photo})
    np.save(folder / "1_info.npy", ff.mmf_info(photo) | {"num_boxes": 2})
    np.save(folder / "2_info.npy", ff.mmf_info(photo) | {"num_boxes": 5})
    files = FeatureFiles([folder])
    assert_same(files["1"], replace(photo, features=photo.features[:2], boxes=photo.boxes[:2]))
    assert len(files["1"].classes) == 2
    with pytest.raises(DataError, match="num_boxes is 5"):
        files["2"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_every_protocol(protocol):
    arrays = [np.arange(6, dtype=">f4").reshape(2, 3).T, np.zeros((0, 4)), np.array(["a", "bc"]), np.int64(3)]
    for found, array in zip(unpickle(pickle.dumps(arrays, protocol)), arrays, strict=True):
        np.testing.assert_array_equal(np.asarray(found), array)


def test_pickle_from_python_2():
    content = (
        b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(I1\nt"
        b"cnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\x00\\x00\\x80?'\ntb."
    )
    assert unpickle(content).tolist() == [1.0]


@pytest.mark.parametrize("place", ["npy", "info", "record", "keys"])
def test_pickles_run_no_code(place, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if place in ("npy", "info"):
        path = ff.write_mmf(tmp_path, {"7": PHOTOS["7"]})
        np.save(path / ("7.npy" if place == "npy" else "7_info.npy"), {"features": Hostile()})
    else:
        pytest.importorskip("lmdb")
        keys = pickle.dumps(Hostile() if place == "keys" else [b"7"])
        path = ff.write_database(tmp_path / "db", {b"keys": keys, b"7": pickle.dumps(Hostile())})
    with pytest.raises(DataError, match="mkdir, which is refused"):
        FeatureFiles([path])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["bottom_up", "lxmert", "oscar_retrieval", "oscar_detections"])
@pytest.mark.parametrize("lost", [7, 88, 345])
def test_truncated_row(layout, lost, tmp_path):
    path = write(layout, tmp_path)
    path.write_bytes(path.read_bytes()[:-lost])
    files = FeatureFiles([path])
    assert_same(files["7"], PHOTOS["7"])
    with pytest.raises(DataError, match=f"'dev-850-0-img0' in .*{path.name}"):
        files["dev-850-0-img0"]


def test_truncated_database(tmp_path):
    path = write("mmf_lmdb", tmp_path)
    os.truncate(path / "data.mdb", (path / "data.mdb").stat().st_size // 2)
    with pytest.raises(DataError, match="cut short"):
        FeatureFiles([path])


@pytest.mark.parametrize(
    ("layout", "cause"), [("bottom_up", "num_boxes is 2"), ("oscar_retrieval", "38 wide")]
)
def test_wrong_num_boxes(layout, cause, tmp_path):
    path = write(layout, tmp_path)
    path.write_bytes(path.read_bytes().replace(b"\t4\t", b"\t2\t"))
    with pytest.raises(DataError, match=cause):
        FeatureFiles([path])["dev-850-0-img0"]


@pytest.mark.parametrize(
    "offsets", ["{0} {1}", "{0} {2}", "{1} {2}", "{0} 5 {2}", "{0} {2} {1}", "0 99999", "x", ""]
)
def test_stale_lineidx(offsets, tmp_path):
    path = ff.write_oscar_retrieval(tmp_path, PHOTOS)
    lineidx = path.with_suffix(".lineidx")
    lineidx.write_text(offsets.format(*lineidx.read_text().split()))
    with pytest.raises(DataError, match=r"features\.lineidx does not match"):
        FeatureFiles([path])["42"]


def test_rows_that_move_after_opening(tmp_path):
    files = FeatureFiles([ff.write_bottom_up(tmp_path, {"1": PHOTOS["7"], "2": PHOTOS["7"]})])
    ff.write_bottom_up(tmp_path, {"2": PHOTOS["7"], "1": PHOTOS["7"]})
    with pytest.raises(DataError, match="has changed"):
        files["1"]


def test_a_file_is_scanned_once(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(rows, "_MIB", 100)  # So that each row takes several reads.
    path = ff.write_bottom_up(tmp_path, PHOTOS)
    FeatureFiles([path])
    (index,) = cache.rglob("*.json")
    index.write_text("[[")
    FeatureFiles([path])
    monkeypatch.delattr(rows, "_scan")
    assert_same(FeatureFiles([path])["7"], PHOTOS["7"])


def test_reads_without_a_cache(tmp_path, cache):
    cache.touch()
    assert_same(FeatureFiles([ff.write_bottom_up(tmp_path, PHOTOS)])["7"], PHOTOS["7"])


def test_ambiguous_keys(tmp_path):
    files = FeatureFiles([ff.write_bottom_up(tmp_path, PHOTOS | {"42": PHOTOS["7"]})])
    assert_same(files["7"], PHOTOS["7"])
    with pytest.raises(DataError, match=r"ambiguous.*'COCO_val2014_000000000042'.*'42'"):
        files["42"]


def test_several_files(tmp_path):
    train = ff.write_oscar(tmp_path, PHOTOS)
    other = ff.random_photo(9)
    files = FeatureFiles([train, ff.write_lxmert(tmp_path, {"7": PHOTOS["7"], "9": other})])
    assert files.extractors == {"bottom-up"}
    assert_same(files["7"], PHOTOS["7"])
    assert_same(files["9"], other)
    with pytest.raises(DataError, match="'7' is ambiguous"):
        FeatureFiles([train, ff.write_bottom_up(tmp_path, {"7": other})])["7"]
    with pytest.raises(DataError, match=r"differ in width.*has 16.*has 8"):
        FeatureFiles([train, ff.write_bottom_up(tmp_path, {"9": ff.random_photo(9, width=8)})])
    with pytest.raises(DataError, match="different extractors"):
        FeatureFiles([train, ff.write_mmf(tmp_path, PHOTOS)])


@pytest.mark.parametrize("layout", ["bottom_up", "oscar", "vilbert", "mmf"])
def test_open_features_remembers_until_the_files_change(layout, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    path = write(layout, tmp_path)
    for file in tmp_path.rglob("*"):  # The clock may not tick between two writes.
        os.utime(file, (0, 0))
    files = open_features([str(path)])
    assert open_features([f"~/{path.name}"]) is files
    assert_same(FeatureFiles([path, path])["7"], PHOTOS["7"])
    write(layout, tmp_path, PHOTOS | {"9": PHOTOS["7"]})
    assert_same(open_features([str(path)])["9"], PHOTOS["7"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train_img_frcnn_feats.pt", b"PK"),
        ("captions.tsv", b"1\ta dog\n"),
        ("train.label.tsv", b'1\t[{"class": "dog"}]\n'),
        ("empty.tsv", b""),
        ("train.yaml", b"img: train.img.tsv"),
    ],
)
def test_unknown_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(DataError, match="known layouts are a bottom-up TSV"):
            FeatureFiles([path])


def test_tensorpack_database(tmp_path):
    pytest.importorskip("lmdb")
    with pytest.raises(DataError, match=r"tensorpack.*known layouts"):
        FeatureFiles([ff.write_database(tmp_path, {b"__keys__": b"\x90"})])


def test_missing_file_and_missing_package(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="no such file"):
        FeatureFiles([tmp_path / "data.mdb"])
    (tmp_path / "data.mdb").touch()
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(DataError, match="pip install lmdb"):
        FeatureFiles([tmp_path])
