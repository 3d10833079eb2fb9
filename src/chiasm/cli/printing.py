"""Results, for standard output."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from chiasm.errors import listing

if TYPE_CHECKING:
    from chiasm.checking import Findings
    from chiasm.runs.run import Run
    from chiasm.tour import DemoResult

_FOR_PROGRAMS = ("top", "chances", "boxes", "confidences", "relations", "trajectory", "benchmark")
_RELATIONS_SHOWN = 5


def as_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each)))


def scores(values: Mapping[str, float]) -> None:
    _table(
        {name: f"{value:,}" if isinstance(value, int) else f"{value:.2f}" for name, value in values.items()}
    )


def trained(run: "Run", in_json: bool) -> None:
    from chiasm.runs.comparison import comparison, leak_note

    validation = run.metrics["validation"]
    if in_json:
        as_json(validation | {"run": run.path, "report": run.folder.report})
    else:
        columns = comparison(run.metrics)
        cells = {
            name: [f"{each[name]:.2f}" if name in each else "" for each in columns.values()]
            for name in validation
        }
        _table(
            {
                name: "".join(f"{cell:>14}" for cell in row)
                for name, row in ({"": list(columns)} | cells).items()
            }
        )
        if note := leak_note(run.metrics):
            print(note)
        print(f"These are validation scores. The report is {run.folder.report}")


def converted(run: "Run", in_json: bool) -> None:
    config = run.config
    features = getattr(config.extractor, "made_by", None)
    if in_json:
        facts = config.model_dump(include={"model", "task", "heads"})
        as_json({"run": run.path, **facts, "features_from": features})
    else:
        heads = ", ".join(config.heads) or "none"
        print(f"Wrote {run.path}: {config.model} ({config.task}), with heads: {heads}.")
        print(f"It reads features from {features}." if features else "It reads raw photos.")


def predictions(rows: Sequence[Mapping[str, Any]]) -> None:
    for row in rows:
        shown = {name: value for name, value in row.items() if name not in _FOR_PROGRAMS}
        print("  ".join(f"{k}: {v:.3f}" if isinstance(v, float) else f"{k}: {v}" for k, v in shown.items()))
        predictions(row.get("relations", [])[:_RELATIONS_SHOWN])


def findings(found: "Findings") -> None:
    from rich.filesize import decimal

    from chiasm.console import clock
    from chiasm.data.columns import describe_sources

    lines = {
        "Data": found.data,
        "Task": found.task,
        "Columns": describe_sources(found.sources),
        "Not read": listing(found.unread_columns),
        "Rows": f"{found.rows:,}, of which {len(found.bad_rows):,} cannot be used",
        "Photos": f"{found.photos:,}",
        "Splits": ", ".join(f"{name} {count:,}" for name, count in found.splits.items()),
        "Labels": listing((f"{name} ({count:,})" for name, count in found.labels.items()), 10),
        "No estimate": found.no_estimate,
    }
    if cost := found.estimate:
        new = f"{cost.photos_to_extract:,} new photos"
        new += f" and {cost.texts_to_extract:,} texts" if cost.texts_to_extract else ""
        new += f" and {cost.clips_to_extract:,} videos or sounds" if cost.clips_to_extract else ""
        lines |= {
            "Starts from": cost.starts_from,
            "Long texts": f"{cost.cut_rows:,} training rows will be cut",
            "Extraction": f"{new}, about {clock(cost.extraction_seconds)}",
            "Training": f"{cost.steps:,} steps, about {clock(cost.training_seconds)} on {cost.hardware}",
            "Disk": f"{decimal(cost.cache_bytes)} for the cache, {decimal(cost.run_bytes)} for the run",
        }
    _table({name: value for name, value in lines.items() if value})
    for line in found.bad_rows:
        print(line)


def demo(result: "DemoResult") -> None:
    # The README's one-line command leaves `chiasm` off the PATH.
    program = "python -m chiasm" if sys.argv[0].endswith("__main__.py") else shlex.quote(sys.argv[0])
    example = [str(result.run), "--image", str(result.example_image), "--text", result.example_text]
    print(f"""
Accuracy on questions about unseen scenes   {result.accuracy:.1f}%
The same model with shuffled images         {result.shuffled_accuracy:.1f}%
Image gain after pre-training               {result.image_gain:.2f} (1 would mean it ignores the picture)

Reports, with curves and examples:
  {result.report}
  {result.pretraining_report}

Ask it something:
  {program} predict {shlex.join(example)}

Then try your own table, with columns image, text and label:
  {program} check photos.csv
  {program} finetune photos.csv --task classify --out runs/mine""")


def _table(lines: Mapping[str, str]) -> None:
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:<{width}}  {value}")
