"""The inputs and outputs of the files: their names, axes and meanings."""

from dataclasses import dataclass

import torch

# The sizes that are traced. They differ, or the exporter would take two axes for one.
TRACED_SIZES = {
    "batch": 10,
    "photos": 2,
    "photos_in_row": 4,
    "regions": 5,
    "text_length": 6,
    "context_length": 7,
    "joined_length": 8,
    "tag_length": 9,
    "height": 128,
    "width": 192,
}

OUTPUTS = {
    "chances": "Calibrated, as `predict` gives them: of each label, or that a text and its photo match.",
    "logits": "What the softmax or sigmoid of `chances` is taken of. They still rank where chances are 0.",
    "image_vectors": "Of unit length, one for each photo.",
    "text_vectors": "Of unit length; zeros for an empty text.",
    "features": "Of each region; for `region_features`.",
    "boxes": "Of each region; for `region_boxes`.",
    "tags": "For each detection, the number of its name in the metadata's `tag_names`.",
}


@dataclass(frozen=True)
class Port:
    axes: tuple[str | int, ...]  # A named one may have any size.
    dtype: torch.dtype
    meaning: str

    def example(self) -> torch.Tensor:
        sizes = [TRACED_SIZES[axis] if isinstance(axis, str) else axis for axis in self.axes]
        return torch.ones(sizes, dtype=self.dtype)


PHOTO_INDEX = Port(
    ("batch", "photos_in_row"), torch.long, "Each row's photos, by their numbers from 0; then -1 for none."
)
PHOTO_SIZES = Port(("photos", 2), torch.long, "Each upright photo's width and height, before it was cropped.")
PHOTO = Port(("height", "width", 3), torch.uint8, "One RGB photo, resized by the metadata's `photo`.")
REGION_BOXES = Port(("photos", "regions", 4), torch.float32, "x1, y1, x2, y2 in fractions of the photo.")
REGION_MASK = Port(("photos", "regions"), torch.long, "1 for a region, then 0 for padding.")


def pixels_port(size: int) -> Port:
    return Port(("photos", size, size, 3), torch.uint8, "RGB photos, resized by the metadata's `photo`.")


def features_port(width: int, made_by: str) -> Port:
    return Port(("photos", "regions", width), torch.float32, f"From {made_by}, padded with zeros.")


def text_ports(name: str, content: str) -> dict[str, Port]:
    axes = "batch", f"{name}_length"
    return {
        f"{name}_ids": Port(axes, torch.long, f"The tokenizer's ids of {content}."),
        f"{name}_mask": Port(
            axes, torch.long, "The tokenizer's attention mask: 1 for a piece, 0 for padding."
        ),
    }
