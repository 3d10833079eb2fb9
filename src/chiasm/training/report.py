"""`metrics.json`, and `report.html`: one file that needs no network and runs no script."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, Template

from chiasm.console import clock
from chiasm.data import photos
from chiasm.data.rows import distinct_pictures
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.extractor import WHOLE_IMAGE
from chiasm.errors import DataError
from chiasm.files import replacing, write_json
from chiasm.runs.comparison import comparison, leak_note
from chiasm.runs.folder import RunConfig, RunFolder
from chiasm.training.checkpoint import Point, Progress
from chiasm.training.data import TrainingData
from chiasm.training.step import Stepper

_THUMBNAIL = 224


@dataclass(frozen=True)
class Curve:
    """Its points lie in a unit square, with y running down as in SVG."""

    title: str
    points: list[tuple[float, float]]
    low: float
    high: float
    dotted: bool


class Reporter:
    def __init__(self, config: RunConfig, data: TrainingData, stepper: Stepper, validation: Corpus) -> None:
        self.config, self.network = config, stepper.network
        self.sources = {picture.digest: picture.source for picture in distinct_pictures(validation.rows)}
        self.thumbnails: dict[tuple[object, ...], str] = {}
        self.facts = {
            "hardware": str(self.network.hardware),
            "training_rows": len(data.train),
            "validation_rows": len(validation),
            "cut_rows": len(self.network.body.cut_rows(stepper.corpus)),
            "left_out": data.left_out,
        }

    def write(self, folder: RunFolder, progress: Progress) -> None:
        assert progress.best is not None
        summary: dict[str, Any] = {
            "validation": progress.best.scores,
            "start": progress.start,
            **progress.best.parts,
            **({"modality_weights": weights} if (weights := progress.best.modality_weights) else {}),
            "best_step": progress.best_step,
            "steps_done": progress.step,
            "steps": progress.schedule.steps,
            "seconds": round(progress.seconds, 1),
        }
        write_json(
            folder.metrics, summary | self.facts | progress.model_dump(include={"losses", "validations"})
        )
        steps = progress.schedule.steps
        page = _template().render(
            config=self.config,
            progress=progress,
            facts=self.facts,
            duration=clock(progress.seconds),
            parameters=sum(parameter.numel() for parameter in self.network.parameters()),
            comparison=comparison(summary),
            leak=leak_note(summary),
            note=self.config.new_task().validation_note,
            curves=_curves(progress.losses, steps, "Training loss: {}", dotted=False)
            + _curves(progress.validations, steps, "Validation: {}", dotted=True),
            thumbnail=self._thumbnail,
        )
        with replacing(folder.report) as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")

    def _thumbnail(self, digest: str, box: Sequence[float] = WHOLE_IMAGE) -> str:
        if (key := (digest, *box)) not in self.thumbnails:
            try:
                image = photos.decode(self.sources[digest], at_least=_THUMBNAIL)
            except DataError:  # It was moved during training, which needs only its regions.
                return ""
            x1, y1, x2, y2 = (fraction * side for fraction, side in zip(box, 2 * image.size, strict=True))
            image = image.crop((int(x1), int(y1), max(x2, int(x1) + 1), max(y2, int(y1) + 1)))
            image.thumbnail((_THUMBNAIL, _THUMBNAIL))
            image.save(encoded := io.BytesIO(), "JPEG", quality=80)
            self.thumbnails[key] = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
        return self.thumbnails[key]


@cache
def _template() -> Template:
    return Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("report.html")


def _curves(points: Sequence[Point], steps: int, title: str, dotted: bool) -> list[Curve]:
    curves = []
    for name in points[0].values if points else ():
        values = [point.values[name] for point in points]
        low, high = min(values), max(values)
        heights = [(high - value) / (high - low) if high > low else 0.5 for value in values]
        placed = [(point.step / steps, height) for point, height in zip(points, heights, strict=True)]
        curves.append(Curve(title.format(name), placed, low, high, dotted))
    return curves
