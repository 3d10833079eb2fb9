"""The commands. Each touches `chiasm.<verb>`, and with it torch, only when it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import chiasm
from chiasm.cli import exporting, printing, searching, serving
from chiasm.cli.arguments import (
    DATA_HELP,
    AnySplit,
    Clusters,
    Data,
    Gallery,
    Json,
    Labels,
    OneAudio,
    OneImage,
    OneTable,
    OneText,
    OneVideo,
    Out,
    Output,
    Overwrite,
    Query,
    Recipe,
    Resume,
    RunPath,
    TaskName,
    one_input,
)
from chiasm.cli.options import with_settings
from chiasm.config import GROUPS, DecodingSettings, HardwareSettings, TableSettings, as_names

app = typer.Typer(
    help="Pre-train, fine-tune, evaluate and serve vision-language models from raw photos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_OF_ONE_REQUEST = ("temperature", "top_p", "sampling_seed", "require", "require_tags")
_OF_FINETUNING = (
    *("task", "negatives", "stages", "imitation_share", "facts", "fact_count"),
    *("self_critical", "beams", "length_penalty", "early_stop"),
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"chiasm {chiasm.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
@with_settings(HardwareSettings)
def demo(
    out: Annotated[Path | None, Option(help="Where to work. The default is a new ./chiasm-demo.")] = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Pre-train, fine-tune and evaluate on generated scenes, with no download."""
    result = chiasm.demo(out, **settings)
    printing.as_json(asdict(result)) if json else printing.demo(result)


@app.command()
@with_settings(*GROUPS, without=_OF_ONE_REQUEST)
def check(
    data: Data,
    config: Recipe = None,
    estimate: Annotated[bool, Option(help="Load the model, to time it on a few rows.")] = True,
    json: Json = False,
    **settings: Any,
) -> None:
    """Show what would be read, every bad row, and the disk and time that training needs."""
    findings = chiasm.check(data, config=config, estimate=estimate, **settings)
    printing.as_json(asdict(findings)) if json else printing.findings(findings)
    if findings.obstacle:
        raise chiasm.DataError(f"Training would stop. {findings.obstacle}")


@app.command("import")
def import_dataset(
    format: Annotated[str, Argument(help="The dataset's name, such as flickr8k, m5product or vqa.")],
    source: Annotated[Path, Argument(help="Its folder or annotation file, as it is shipped.")],
    output: Annotated[Path, Option("--output", "-o", help="The rows to write, such as rows.jsonl.")],
    images: Annotated[Path | None, Option(help="The photos' folder, if it lies elsewhere.")] = None,
) -> None:
    """Turn a public dataset into rows."""
    chiasm.import_dataset(format, source, output, images)


@app.command()
def score(
    benchmark: Annotated[str, Argument(help="The benchmark's name, such as vqa, nlvr2 or m5product.")],
    predictions: Annotated[Path, Argument(help="In its official submission format.")],
    references: Annotated[Path, Argument(help="Its annotation file, as it is shipped.")],
    json: Json = False,
) -> None:
    """Score a file of predictions by a benchmark's official metric, with no model."""
    scores = chiasm.score(benchmark, predictions, references)
    printing.as_json(scores) if json else printing.scores(scores)


@app.command()
def convert(
    family: Annotated[str, Argument(help="visualbert, vl-bert, vilbert, oscar, vinvl, soho or scale.")],
    checkpoint: Annotated[Path, Argument(help="The official checkpoint's file, or its folder.")],
    out: Out,
    task: Annotated[
        str | None, Option(help="The head that answers, if there are several: vqa, gqa, retrieval and so on.")
    ] = None,
    labels: Annotated[
        Path | None, Option(help="The classes in the head's order: one for each line, or a JSON list.")
    ] = None,
    config: Annotated[Path | None, Option(help="The checkpoint's own config, if it lies elsewhere.")] = None,
    features_from: Annotated[
        str | None, Option(help="The extractor that it was trained on. The default is the release's.")
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Make a run of an official checkpoint."""
    run = chiasm.convert(
        family,
        checkpoint,
        out=out,
        task=task,
        labels=labels,
        config=config,
        features_from=features_from,
        overwrite=overwrite,
    )
    printing.converted(run, json)


@app.command()
@with_settings(*GROUPS, without=(*_OF_FINETUNING, *_OF_ONE_REQUEST))
def pretrain(
    data: Annotated[list[Path], Argument(help=DATA_HELP)],
    out: Out,
    config: Recipe = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    json: Json = False,
    **settings: Any,
) -> None:
    """Pre-train on photos with text, from pretrained parts or from an earlier run."""
    run = chiasm.pretrain(*data, out=out, config=config, resume=resume, overwrite=overwrite, **settings)
    printing.trained(run, json)


@app.command()
@with_settings(*GROUPS, without=("objectives", "mask_rate", *_OF_ONE_REQUEST))
def finetune(
    data: Annotated[list[Path], Argument(help=DATA_HELP)],
    out: Out,
    config: Recipe = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    json: Json = False,
    **settings: Any,
) -> None:
    """Train for a task, or for one on each table, from pretrained parts or from an earlier run."""
    run = chiasm.finetune(*data, out=out, config=config, resume=resume, overwrite=overwrite, **settings)
    printing.trained(run, json)


@app.command()
@with_settings(TableSettings, DecodingSettings, HardwareSettings)
def evaluate(
    run: RunPath,
    data: Data,
    task: TaskName = None,
    split: Annotated[
        str | None,
        Option(help="train, val, test, all or a subset such as testA. Default: test, else val, else all."),
    ] = None,
    max_photos: Annotated[int | None, Option(help="Use only the rows of the first N photos.")] = None,
    folds: Annotated[int | None, Option(help="Average over N equal runs of photos: 5 for COCO 1K.")] = None,
    candidates: Annotated[
        int | None,
        Option(help="Best matches by vector that the fusion layers rank again. Default: the run's."),
    ] = None,
    query: Query = None,
    gallery: Gallery = None,
    clusters: Clusters = None,
    labels: Labels = None,
    score_unknown_labels: Annotated[
        bool, Option("--score-unknown-labels", help="Count a label that the run lacks as wrong, and go on.")
    ] = False,
    json: Json = False,
    **settings: Any,
) -> None:
    """Score a run on data with answers."""
    scores = chiasm.evaluate(
        run,
        data,
        task=task,
        split=split,
        max_photos=max_photos,
        folds=folds,
        candidates=candidates,
        query=query,
        gallery=gallery,
        clusters=clusters,
        labels=as_names(labels),
        score_unknown_labels=score_unknown_labels,
        **settings,
    )
    printing.as_json(scores) if json else printing.scores(scores)


@app.command()
@with_settings(TableSettings, DecodingSettings, HardwareSettings)
def predict(
    run: RunPath,
    data: Annotated[Path | None, Argument(help=DATA_HELP)] = None,
    image: OneImage = None,
    text: OneText = None,
    table: OneTable = None,
    video: OneVideo = None,
    audio: OneAudio = None,
    tags: Annotated[list[str] | None, Option(help="What the one photo shows, as dog,ball.")] = None,
    context: Annotated[str | None, Option(help="One input's facts or history.")] = None,
    choice: Annotated[list[str] | None, Option(help="choice: one of the input's options. Repeats.")] = None,
    box: Annotated[list[str] | None, Option(help="One input's candidate, as x1,y1,x2,y2. Repeats.")] = None,
    span: Annotated[str | None, Option(help="grounding: the phrase of the text to find.")] = None,
    triple: Annotated[str | None, Option(help="relation: one to verify, as person,ride,horse.")] = None,
    draw: Annotated[Path | None, Option(help="Save the one photo with its boxes, as a .png or .jpg.")] = None,
    word: Annotated[
        str | None, Option(help="With --draw: a heat map of where it looked for this word.")
    ] = None,
    task: TaskName = None,
    query: Query = None,
    gallery: Gallery = None,
    clusters: Clusters = None,
    labels: Labels = None,
    split: AnySplit = None,
    output: Output = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Answer for one input, or for every row of DATA."""
    one = one_input(image, text, table, video, audio) | {"tags": as_names(tags)}
    one |= {"context": context, "choices": choice or None, "span": span, "triple": triple}
    one["boxes"] = [each.split(",") for each in box] if box else None
    if draw or word:
        _check_picture(draw, image)
    asked = {
        "query": query,
        "gallery": gallery,
        "clusters": clusters,
        "labels": as_names(labels),
        "split": split,
    }
    with _writing(output, data) as rows:
        opened = chiasm.load(run, **{name: settings.pop(name) for name in HardwareSettings.model_fields})
        answer = opened.predict(data, **one, task=task, **asked, **settings)
        rows += answer if data else [answer]
    if draw:
        from chiasm.data.drawing import save_picture

        save_picture(draw, opened.draw(**one, word=word, task=task, found=answer, **settings))
        print(f"Drew {draw}", file=sys.stderr)
    if json:
        printing.as_json({"predictions": rows} if data else answer)
    elif output:
        print(f"Wrote {len(rows):,} predictions to {output}")
    else:
        printing.predictions(rows)


@app.command()
@with_settings(TableSettings, HardwareSettings)
def embed(
    run: RunPath,
    data: Annotated[Path | None, Argument(help=DATA_HELP)] = None,
    image: OneImage = None,
    text: OneText = None,
    table: OneTable = None,
    video: OneVideo = None,
    audio: OneAudio = None,
    of: Annotated[
        str, Option(help="Some modalities, as image or text,table; or joint: all that a row has.")
    ] = "joint",
    split: AnySplit = None,
    output: Output = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Make a unit vector for one input, or for every row of DATA."""
    if data and not (output or json):
        raise chiasm.SettingsError("Name a file for the vectors, as in -o vectors.parquet.")
    with _writing(output, data) as rows:
        one = one_input(image, text, table, video, audio)
        answer = chiasm.embed(run, data, **one, of=of, split=split, **settings)
        rows += answer if data else [{"id": "1", "vector": answer}]
    if output and not json:
        print(f"Wrote {len(rows):,} vectors to {output}")
    elif output:
        printing.as_json({"output": output, "rows": len(rows)})
    else:
        printing.as_json({"vectors": rows} if data else {"vector": answer})


for command in (searching.index, searching.search, serving.serve, exporting.export):
    app.command()(command)


def _check_picture(path: Path | None, images: list[str] | None) -> None:
    from chiasm.data.drawing import check_picture_name

    if path is None or not images:
        raise chiasm.SettingsError("A picture takes one input's --image, and a file to --draw it in.")
    check_picture_name(path)
    if any(Path(image).resolve() == path.resolve() for image in images):
        raise chiasm.SettingsError(f"Drawing in {path} would replace the photo. Choose another name.")


@contextmanager
def _writing(output: Path | None, data: Path | None) -> Iterator[list[dict[str, Any]]]:
    """Yield a list to fill with rows. A bad `output` is refused before the work."""
    from chiasm.data.output import check_output
    from chiasm.scoring.submissions import write_predictions

    if output:
        check_output(output, data)
    rows: list[dict[str, Any]] = []
    yield rows
    if output:
        write_predictions(output, rows)
