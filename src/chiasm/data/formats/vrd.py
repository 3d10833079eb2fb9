"""Visual Relationship Detection (Lu et al., 2016)."""

from collections.abc import Iterator
from pathlib import Path

from chiasm.data.formats.boxes import Box, Scaler
from chiasm.data.formats.finding import Photos, annotation_files
from chiasm.data.formats.reading import Record, Row, blaming, load, pick
from chiasm.data.formats.subsets import split_columns, subset_of


class _Object(Record):
    category: int
    bbox: Box

    @property
    def corners(self) -> Box:
        top, bottom, left, right = self.bbox  # Counted from 1.
        return left - 1, top - 1, right - 1, bottom - 1


class _Relation(Record):
    subject: _Object
    predicate: int
    object: _Object


def read(source: Path, images: Path | None) -> Iterator[Row]:
    """Repeated relations and photos with none are kept, as the official recall counts them."""
    photos, scaler = Photos(source, images), Scaler()
    for file in annotation_files(source, "annotations_train.json", "annotations_test.json"):
        content, subset = load(file, dict[str, list[_Relation]]), subset_of(file)
        objects, predicates = (
            load(file.with_name(f"{n}.json"), list[str]) for n in ("objects", "predicates")
        )
        for name, listed in content.items():
            photo, relations = photos.find(name, f"sg_dataset/sg_{subset}_images", f"sg_{subset}_images"), []
            for each in listed:
                subject_box, object_box = scaler.fit([each.subject.corners, each.object.corners], photo)
                with blaming(file, name):
                    names = {
                        "subject": pick(objects, each.subject.category, "object class"),
                        "predicate": pick(predicates, each.predicate, "predicate"),
                        "object": pick(objects, each.object.category, "object class"),
                    }
                relations.append(names | {"subject_box": subject_box, "object_box": object_box})
            yield {"id": name, "image": photo, "relations": relations} | split_columns(subset)
