"""A benchmark's official metric on its official files. Nothing here needs a model or torch."""

from collections.abc import Callable
from pathlib import Path

from chiasm.config import PathLike
from chiasm.data.formats.reading import blaming
from chiasm.errors import SettingsError, suggest
from chiasm.scoring import (
    captions,
    gqa,
    grounding,
    m5product,
    multi30k,
    nlvr,
    r2r,
    snli_ve,
    vcr,
    visdial,
    vqa,
    vrd,
)

# (predictions, references) -> scores
Scorer = Callable[[Path, Path], dict[str, float]]

BENCHMARKS: dict[str, Scorer] = {
    "captions": captions.score,
    "flickr30k-entities": grounding.score_entities,
    "gqa": gqa.score,
    "m5product": m5product.score,
    "meteor": captions.score_meteor,
    "multi30k": multi30k.score,
    "nlvr": nlvr.score_nlvr,
    "nlvr2": nlvr.score_nlvr2,
    "nocaps": captions.score_nocaps,
    "okvqa": vqa.score,
    "r2r": r2r.score,
    "refcoco": grounding.score_refcoco,
    "snli-ve": snli_ve.score,
    "spice": captions.score_spice,
    "vcr": vcr.score,
    "visdial": visdial.score,
    "vqa": vqa.score,
    "vrd": vrd.score,
}


def score(benchmark: str, predictions: PathLike, references: PathLike) -> dict[str, float]:
    """Score predictions as the benchmark's evaluator would. Scores are percentages, metres or ranks."""
    if benchmark not in BENCHMARKS:
        raise SettingsError(f"Unknown benchmark {benchmark!r}. {suggest(benchmark, BENCHMARKS)}")
    paths = Path(predictions).expanduser(), Path(references).expanduser()
    for path in paths:
        with blaming(path):
            path.stat()  # Before any long read.
    return BENCHMARKS[benchmark](*paths)
