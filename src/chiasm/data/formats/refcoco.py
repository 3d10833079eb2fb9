"""RefCOCO, RefCOCO+ (Yu et al., 2016) and RefCOCOg (Mao et al., 2016), and MiniGPT-4's export of them."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from chiasm.data.features.pickles import unpickle
from chiasm.data.formats.boxes import Box, Scaler, Sized, from_corner_and_size
from chiasm.data.formats.finding import CocoPhotos, annotation_files
from chiasm.data.formats.reading import Record, Row, blaming, checked, load, pick, tidy
from chiasm.data.formats.subsets import split_columns, subset_of
from chiasm.errors import first_line


class _Sentence(Record):
    sent_id: int
    sent: str


class _Ref(Record):
    ref_id: int
    ann_id: int
    image_id: int
    split: str
    sentences: list[_Sentence]


class _Image(Sized):
    id: int


class _Object(Record):
    id: int
    bbox: Box


class _Instances(Record):
    images: list[_Image]
    annotations: list[_Object]


class _Exported(Sized):
    img_id: str = Field(pattern=r"^COCO_train2014_\d+_\d+$")
    sents: str
    bbox: Box


# A row with no photo or box yet, the photo's id, its stated size, and the box as COCO writes it.
_Expression = tuple[Row, int, Sized, Box]


def read(source: Path, images: Path | None) -> Iterator[Row]:
    """A folder gives the usual splits. `refs(google).p` repeats the sentences, and is read by name."""
    photos, scaler = CocoPhotos(source, images), Scaler()
    for file in annotation_files(source, "refs(unc).p", "refs(umd).p", "refcoco*_*.json"):
        for row, image_id, stated, box in (_exported if file.suffix == ".json" else _official)(file):
            photo = photos.numbered(image_id, "train2014")
            yield row | {
                "image": photo,
                "target_boxes": scaler.fit([from_corner_and_size(box)], photo, stated.size),
            }


def _official(file: Path) -> Iterator[_Expression]:
    with blaming(file):
        refs = checked(_unpickled(file.read_bytes()), list[_Ref])
    instances, dataset = load(file.with_name("instances.json"), _Instances), file.parent.name
    sizes = {image.id: image for image in instances.images}
    boxes = {each.id: each.bbox for each in instances.annotations}
    for ref in refs:
        with blaming(file, f"ref {ref.ref_id}"):
            stated = pick(sizes, ref.image_id, "image in instances.json with the id")
            box = pick(boxes, ref.ann_id, "annotation in instances.json with the id")
            split = split_columns(ref.split)
        for each in ref.sentences:
            row = {"id": f"{dataset}/{each.sent_id}", "text": tidy(each.sent), "dataset": dataset}
            yield row | split, ref.image_id, stated, box


def _unpickled(content: bytes) -> object:
    try:
        return unpickle(content)
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"it cannot be read as a pickle ({first_line(error)})") from None


def _exported(file: Path) -> Iterator[_Expression]:
    dataset, subset = file.stem.partition("_")[0], subset_of(file)
    for number, each in enumerate(load(file, list[_Exported])):
        row = {"id": f"{dataset}/{subset}/{number}", "text": tidy(each.sents), "dataset": dataset}
        yield row | split_columns(subset), int(each.img_id.split("_")[2]), each, each.bbox
