"""Multi30k: translations, and descriptions in German."""

from pathlib import Path

from chiasm.console import log
from chiasm.data.formats import multi30k
from chiasm.errors import DataError
from chiasm.metrics.captions import caption_scores, tokenised_bleu, translation_scores
from chiasm.scoring.parts import match_parts
from chiasm.scoring.texts import Cells, Items, read_references

_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx")


def score(predictions: Path, references: Path) -> dict[str, float]:
    items = Items(_rows(references), references)
    if predictions.suffix.lower() in _TABLES:
        given = items.outputs_in(predictions)
    else:
        lines = multi30k.read_lines(predictions, len(items.all), f"the examples in {references}")
        given = [(item.id, line) for item, line in zip(items.all, lines, strict=True)]
    scored, outputs = match_parts(predictions, given, items.all)
    texts = [item.texts for item in scored]
    if not multi30k.parse_name(references).get("tokenised"):
        return translation_scores(outputs, texts) | caption_scores(outputs, texts)
    if any(output != output.lower() for output in outputs):
        raise DataError(
            f"{references} is tokenised and in lower case, but {predictions} has capitals. "
            "Give the references in raw/, or prepare the predictions with Moses as the makers did."
        )
    return {"tokenised_bleu": tokenised_bleu(outputs, texts)}


def _rows(references: Path) -> list[Cells]:
    name = multi30k.parse_name(references)
    if references.is_dir():
        log.info("The references are the German ones. For another language, name its file.")
    if references.is_dir() or name.get("description"):
        return list(multi30k.read(references.absolute(), None))
    if references.suffix.lower() in _TABLES:
        return read_references(references)
    # One file of translations needs no list of photos, and may have any name.
    part, lines = name.get("part", references.name), multi30k.read_lines(references)
    if "" in lines:
        raise DataError(f"{references}, line {lines.index('') + 1}: it is blank.")
    return [{"id": f"{part}-{n}", "target": [line], "subset": part} for n, line in enumerate(lines, 1)]
