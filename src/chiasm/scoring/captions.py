"""COCO captions, nocaps, and any other photos with references."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from chiasm.console import log
from chiasm.data.formats import karpathy
from chiasm.data.formats.reading import Record, load, read_json
from chiasm.metrics.captions import caption_scores
from chiasm.scoring import coco_tools
from chiasm.scoring.parts import match_parts
from chiasm.scoring.texts import Cells, Item, Items, read_references

# (candidates, each one's references) -> scores
_Metric = Callable[[Sequence[str], Sequence[Sequence[str]]], dict[str, float]]

_DOMAINS = ("in-domain", "near-domain", "out-domain")


class _Image(Record):
    id: str
    file_name: str | None = None
    domain: str | None = None


class _Caption(Record):
    image_id: str
    caption: str


class _Annotations(Record):
    images: list[_Image] = Field(default_factory=list)
    annotations: list[_Caption] = Field(default_factory=list)


def score(predictions: Path, references: Path) -> dict[str, float]:
    return _scores(caption_scores, *_matched(predictions, references))


def score_nocaps(predictions: Path, references: Path) -> dict[str, float]:
    items, outputs = _matched(predictions, references, whole=True)
    if not any(item.domain in _DOMAINS for item in items):
        log.warning(f"No scores by domain: {references} does not give its photos' `domain`.")
    return _scores(caption_scores, items, outputs)


def score_meteor(predictions: Path, references: Path) -> dict[str, float]:
    return _scores(coco_tools.meteor, *_matched(predictions, references))


def score_spice(predictions: Path, references: Path) -> dict[str, float]:
    return _scores(coco_tools.spice, *_matched(predictions, references))


def _scores(metric: _Metric, items: list[Item], outputs: list[str]) -> dict[str, float]:
    """Each of nocaps' domains is also scored as a corpus of its own."""
    scores = metric(outputs, [item.texts for item in items])
    for domain in _DOMAINS:
        if own := [at for at, item in enumerate(items) if item.domain == domain]:
            its = metric([outputs[at] for at in own], [items[at].texts for at in own])
            scores |= {f"{name}_{domain.replace('-', '_')}": value for name, value in its.items()}
    return scores


def _matched(predictions: Path, references: Path, *, whole: bool = False) -> tuple[list[Item], list[str]]:
    content = _json_object(references)
    if is_coco := content is not None and "dataset" not in content:
        rows = _coco_rows(load(references, _Annotations, content))
    else:
        rows = list(karpathy.read(references.absolute(), None)) if content else read_references(references)
    items = Items(rows, references)
    given, wanted = items.outputs_in(predictions), items.all
    if is_coco and not whole:
        # As the evaluator does: Karpathy's test photos are 5,000 of val2014's 40,504.
        answered = dict(given)
        wanted = [item for item in wanted if item.id in answered] or wanted
    matched = match_parts(predictions, given, wanted)
    if left_out := len(items.all) - len(wanted):
        log.warning(f"{left_out:,} of the photos in {references} have no prediction, and are not scored.")
    return matched


def _json_object(path: Path) -> dict[str, Any] | None:
    """None for a table of rows, which is a list if it is JSON."""
    if path.suffix.lower() != ".json":
        return None
    return content if isinstance(content := read_json(path), dict) else None


def _coco_rows(content: _Annotations) -> list[Cells]:
    images = {each.id: {"image": each.file_name, "domain": each.domain} for each in content.images}
    return [
        {"image_id": each.image_id, "text": each.caption} | images.get(each.image_id, {})
        for each in content.annotations
    ]
