"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DATA_HELP = "A CSV, TSV, JSON Lines, Parquet or Excel table, or a folder of photos."
Data = Annotated[Path, Argument(help=DATA_HELP)]
RunPath = Annotated[
    str, Argument(help="A run folder, or the hub id of a SigLIP or CLIP model to use zero-shot.")
]
Labels = Annotated[
    list[str] | None, Option(help="Zero-shot classes, as cat,dog. Default: the label column's.")
]
OneImage = Annotated[list[str] | None, Option(help="One input's photo, in place of DATA. May repeat.")]
OneText = Annotated[str | None, Option(help="One input's text, in place of DATA.")]
OneTable = Annotated[list[str] | None, Option(help="One input's field, as brand=Acme. May repeat.")]
OneVideo = Annotated[str | None, Option(help="scale: one input's video.")]
OneAudio = Annotated[str | None, Option(help="scale: one input's sound. The default is the video's.")]
Query = Annotated[str | None, Option(help="The modalities to retrieve or cluster by, as text,table.")]
Gallery = Annotated[str | None, Option(help="The modalities of the items to retrieve. Default: the query's.")]
Clusters = Annotated[int | None, Option(help="How many to make. `evaluate` defaults to one for each label.")]
AnySplit = Annotated[str | None, Option(help="train, val or test. The default is all rows.")]
Output = Annotated[
    Path | None, Option("--output", "-o", help="Write a .parquet, .jsonl, .json, .csv or .tsv file.")
]
Out = Annotated[Path, Option("--out", help="The run folder to make.")]
Recipe = Annotated[Path | None, Option("--config", help="A TOML file of settings. Flags win over it.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in --out, if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
TaskName = Annotated[
    str | None, Option(help="The default is what the run was trained for. Any run can cluster.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]


def one_input(
    image: list[str] | None, text: str | None, table: list[str] | None, video: str | None, audio: str | None
) -> dict[str, Any]:
    fields = {name: value for name, _, value in (field.partition("=") for field in table or ())}
    return {"image": image or None, "text": text, "table": fields or None, "video": video, "audio": audio}
