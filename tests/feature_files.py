"""Writers of region-feature files. Each takes a folder and photos by key, and returns the path to open.

A layout drops what it has no place for. Where it needs a size and the photo has none, it gets SIZE.
"""

import base64
import json
import pickle
from itertools import accumulate

import numpy as np
import yaml

from chiasm.data.features import StoredPhoto

SIZE = (640, 480)


def random_photo(seed, regions=3, width=16):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.random((regions, 2, 2), dtype=np.float32), axis=1).reshape(regions, 4)
    objects = rng.integers(1, 1601, regions)
    return StoredPhoto(
        features=rng.random((regions, width), dtype=np.float32) * 5,
        boxes=corners,
        size=(500 + seed, 300 + seed),
        classes=(np.arange(1601) == objects[:, None]).astype(np.float32),
        tags=tuple(f"thing {number}" for number in objects),
    )


def encode(array, dtype="<f4"):
    return base64.b64encode(np.asarray(array, dtype).tobytes()).decode()


def write_rows(path, rows, end="\n", lineidx=False):
    lines = [("\t".join(map(str, row)) + end).encode() for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(lines))
    if lineidx:
        starts = accumulate(map(len, lines[:-1]), initial=0)
        path.with_suffix(".lineidx").write_text("".join(f"{start}\n" for start in starts))
    return path


def write_database(path, entries):
    """Built under another name, since LMDB will not open a file that this process is reading."""
    import lmdb

    path.mkdir(parents=True, exist_ok=True)
    room = 2 * sum(len(value) + (1 << 14) for value in entries.values()) + (1 << 20)
    partial = path / "partial"
    with (
        lmdb.open(str(partial), subdir=False, lock=False, sync=False, map_size=room) as environment,
        environment.begin(write=True) as transaction,
    ):
        for key, value in entries.items():
            transaction.put(key, value)
    partial.replace(path / "data.mdb")
    return path


def write_records(path, records, protocol=3):
    entries = {key.encode(): record for key, record in records.items()}
    entries[b"keys"] = list(entries)
    return write_database(path, {key: pickle.dumps(value, protocol) for key, value in entries.items()})


def _size(photo):
    return photo.size or SIZE


def _pixels(photo):
    return (photo.boxes * np.tile(_size(photo), 2)).astype(np.float32)


def _with_boxes(photo):
    return np.hstack([photo.features, photo.boxes, photo.boxes[:, 2:] - photo.boxes[:, :2]])


def _objects(photo):
    rects = _pixels(photo).tolist()
    return [{"class": tag, "rect": rects[i % len(rects)]} for i, tag in enumerate(photo.tags)]


def _write_sizes(path, photos):
    sizes = {key: dict(zip(("width", "height"), _size(photo), strict=True)) for key, photo in photos.items()}
    write_rows(path, [(key, json.dumps([size])) for key, size in sizes.items()], lineidx=True)


def write_bottom_up(folder, photos):
    rows = [
        (key, *_size(photo), len(photo.features), encode(_pixels(photo)), encode(photo.features))
        for key, photo in photos.items()
    ]
    return write_rows(folder / "trainval_36.tsv", rows)


def write_lxmert(folder, photos):
    """Each region gets its likeliest class other than the background."""
    rows = []
    for key, photo in photos.items():
        count = len(photo.features)
        objects = photo.classes[:, 1:].argmax(1) if photo.classes.shape[1] > 1 else np.zeros(count)
        sure = encode(np.ones(count))
        labels = (encode(objects, "<i8"), sure, encode(np.zeros(count), "<i8"), sure)
        rows.append(
            (key, *_size(photo)[::-1], *labels, count, encode(_pixels(photo)), encode(photo.features))
        )
    return write_rows(folder / "train2014_obj36.tsv", rows, end="\r\n")


def write_oscar(folder, photos):
    """The captioning layout, by its YAML file."""
    features = [
        (key, json.dumps({"num_boxes": len(photo.features), "features": encode(_with_boxes(photo))}))
        for key, photo in photos.items()
    ]
    write_rows(folder / "train.feature.tsv", features, lineidx=True)
    labels = [(key, json.dumps(_objects(photo))) for key, photo in photos.items()]
    write_rows(folder / "train.label.tsv", labels, lineidx=True)
    _write_sizes(folder / "train.hw.tsv", photos)
    path = folder / "train.yaml"
    path.write_text(yaml.safe_dump({role: f"train.{role}.tsv" for role in ("feature", "label", "hw")}))
    return path


def write_oscar_retrieval(folder, photos):
    labels = [
        (
            key,
            json.dumps({"image_w": _size(photo)[0], "image_h": _size(photo)[1], "objects": _objects(photo)}),
        )
        for key, photo in photos.items()
    ]
    write_rows(folder / "predictions.tsv", labels, lineidx=True)
    rows = [(key, len(photo.features), encode(_with_boxes(photo))) for key, photo in photos.items()]
    return write_rows(folder / "features.tsv", rows, lineidx=True)


def write_oscar_detections(folder, photos):
    rows = []
    for key, photo in photos.items():
        tags = photo.tags + ("thing",) * len(photo.features)
        objects = [
            {"rect": rect, "class": tag, "conf": 0.9, "feature": encode(feature)}
            for rect, tag, feature in zip(_pixels(photo).tolist(), tags, photo.features, strict=False)
        ]
        rows.append((key, json.dumps({"objects": objects})))
    _write_sizes(folder / "hw.tsv", photos)
    return write_rows(folder / "predictions.tsv", rows, lineidx=True)


def _vilbert_record(key, photo, form):
    width, height = _size(photo)
    return {
        "image_id": key,
        "image_h": str(height),
        "image_w": str(width),
        "num_boxes": str(len(photo.features)),
        "boxes": form(_pixels(photo)),
        "features": form(photo.features),
    }


def write_vilbert(folder, photos):
    """The base64 form."""
    records = {key: _vilbert_record(key, photo, encode) for key, photo in photos.items()}
    return write_records(folder / "vilbert.lmdb", records)


def write_vilbert_arrays(folder, photos):
    records = {key: _vilbert_record(key, photo, np.asarray) for key, photo in photos.items()}
    return write_records(folder / "vilbert_arrays.lmdb", records)


def mmf_info(photo):
    if photo.boxes is None:
        return {}
    return {
        "bbox": _pixels(photo),
        "num_boxes": np.int64(len(photo.features)),
        "cls_prob": photo.classes if photo.classes.size else None,
        "image_width": _size(photo)[0],
        "image_height": _size(photo)[1],
    }


def _save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, value)


def write_mmf(folder, photos):
    """A photo without boxes gets no _info.npy."""
    for key, photo in photos.items():
        _save(folder / "mmf" / f"{key}.npy", photo.features)
        if info := mmf_info(photo):
            _save(folder / "mmf" / f"{key}_info.npy", info)
    return folder / "mmf"


def write_mmf_dicts(folder, photos):
    for key, photo in photos.items():
        _save(folder / "mmf_dicts" / f"{key}.npy", {"image_feat": photo.features, **mmf_info(photo)})
    return folder / "mmf_dicts"


def write_mmf_vinvl(folder, photos):
    for key, photo in photos.items():
        rows, (width, height) = _with_boxes(photo), _size(photo)
        _save(folder / "mmf_vinvl" / f"{key}.npy", rows)
        info = {"bbox": rows[:, -6:], "image_width": width, "image_height": height}
        _save(folder / "mmf_vinvl" / f"{key}_info.npy", info)
    return folder / "mmf_vinvl"


def write_mmf_lmdb(folder, photos):
    records = {key: {"features": photo.features, **mmf_info(photo)} for key, photo in photos.items()}
    return write_records(folder / "mmf.lmdb", records)
