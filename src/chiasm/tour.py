"""The whole job on generated scenes, with no download."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from chiasm.config import HardwareSettings, PathLike, read_settings
from chiasm.console import log
from chiasm.data.scenes import write_scenes
from chiasm.errors import RunError
from chiasm.training.verbs import finetune, pretrain

_SCENES = 2000
_PRETRAINING_STEPS, _FINETUNING_STEPS = 1200, 1800


@dataclass(frozen=True)
class DemoResult:
    accuracy: float
    shuffled_accuracy: float  # the same model and questions, each with another scene's picture
    image_gain: float
    run: Path
    report: Path
    pretraining_report: Path
    example_image: Path
    example_text: str


def demo(out: PathLike | None = None, **settings: Any) -> DemoResult:
    """Draw scenes, pre-train on their captions, fine-tune on questions, and test. Takes `device`."""
    hardware = read_settings(HardwareSettings, settings).model_dump()
    folder = _new_folder(out)
    log.info(f"1/4 Drawing {_SCENES:,} scenes in {folder / 'scenes'}")
    scenes = write_scenes(folder / "scenes", _SCENES)
    log.info("2/4 Pre-training a tiny VisualBERT on their captions")
    common = {"batch_size": 64, "validations": 4, **hardware}
    pretrained = pretrain(
        scenes.captions,
        out=folder / "pretrained",
        model="visualbert",
        size="tiny",
        steps=_PRETRAINING_STEPS,
        **common,
    )
    log.info("3/4 Fine-tuning it to answer questions")
    run = finetune(
        scenes.questions,
        out=folder / "finetuned",
        model=pretrained.path,
        task="classify",
        steps=_FINETUNING_STEPS,
        **common,
    )
    log.info("4/4 Testing on unseen scenes, with their own pictures and with shuffled ones")
    rows = map(json.loads, scenes.questions.read_text(encoding="utf-8").splitlines())
    test = [row | {"image": scenes.questions.parent / row["image"]} for row in rows if row["split"] == "test"]
    order = np.random.default_rng(0).permutation(len(test))
    shuffled = [row | {"image": test[other]["image"]} for row, other in zip(test, order, strict=True)]
    return DemoResult(
        accuracy=run.evaluate(test, split="all")["accuracy"],
        shuffled_accuracy=run.evaluate(shuffled, split="all")["accuracy"],
        image_gain=pretrained.metrics["validation"]["image_gain"],
        run=run.path,
        report=run.folder.report,
        pretraining_report=pretrained.folder.report,
        example_image=test[0]["image"],
        example_text=test[0]["text"],
    )


def _new_folder(out: PathLike | None) -> Path:
    if out is None:
        names = (Path("chiasm-demo" if number == 1 else f"chiasm-demo-{number}") for number in count(1))
        return next(path for path in names if not path.exists())
    folder = Path(out).expanduser()
    if taken := [name for name in ("scenes", "pretrained", "finetuned") if (folder / name).exists()]:
        raise RunError(f"{folder / taken[0]} exists already. Choose another --out.")
    return folder
