"""A trained run in use."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from PIL import Image

from chiasm.config import (
    DecodingSettings,
    HardwareSettings,
    PathLike,
    TableSettings,
    flag,
    read_settings,
    take_settings,
)
from chiasm.console import log
from chiasm.data import drawing, photos
from chiasm.data.columns import Needs
from chiasm.data.examples import Row
from chiasm.data.rows import count_seen, distinct_pictures, leave_out_bad, read_rows, refuse_if_too_bad
from chiasm.data.splits import assign_splits, narrow_to_split, select_split
from chiasm.data.tables import Data
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.store import Store
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.errors import DataError, RunError, SettingsError, listing
from chiasm.models.network import Network
from chiasm.nn.hardware import choose_hardware
from chiasm.runs.evaluation import mean_scores, refuse_unknown_labels, skip_unknowable
from chiasm.runs.folder import RunFolder
from chiasm.runs.heat import heat_of
from chiasm.runs.inputs import Answer, Inputs, heading, one_or_the_other, one_row
from chiasm.runs.requests import (
    Modalities,
    asked_modalities,
    named_modalities,
    needs_of,
    only,
    part_for,
    readable,
    set_decoding,
    task_on_vectors,
)
from chiasm.tasks import find_task
from chiasm.tasks.base import Task
from chiasm.tasks.cluster import Cluster
from chiasm.tasks.grounding import Grounding
from chiasm.tasks.relation import Relations
from chiasm.tasks.subsets import require_alignment


class Run:
    """A run folder, opened. `chiasm.load`, `pretrain`, `finetune` and `convert` return one."""

    def __init__(self, path: PathLike, settings: HardwareSettings) -> None:
        self.path = Path(path).expanduser().absolute()
        self.folder = RunFolder(self.path)
        self.config = self.folder.read_config()
        self.hardware = choose_hardware(settings)
        self.extractor = self.config.new_extractor(self.folder.extractor, self.hardware)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, model={self.config.model!r}, task={self.config.task!r})"

    @cached_property
    def model(self) -> Network:
        """A plain `torch.nn.Module`, with the best checkpoint's weights."""
        return self.folder.read_network(self.config, self.extractor).eval()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.folder.read_tokenizer()

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`: validation scores, curves and what was skipped."""
        return json.loads(self.folder.metrics.read_bytes())

    def evaluate(
        self,
        data: Data,
        *,
        task: str | None = None,
        split: str | None = None,
        max_photos: int | None = None,
        folds: int | None = None,
        candidates: int | None = None,
        query: Modalities | None = None,
        gallery: Modalities | None = None,
        clusters: int | None = None,
        labels: Sequence[str] | None = None,
        score_unknown_labels: bool = False,
        **settings: Any,
    ) -> dict[str, float]:
        """Scores in percent, with counts of the rows that were used, skipped and cut.

        `split` defaults to `test`, else `val`, else all rows, by what the data marks. Retrieval goes from
        the modalities of `query` to those of `gallery`; the task `cluster` groups by those of `query`.
        With `folds`, the scores are means over that many runs of consecutive photos.
        """
        decoding = take_settings(DecodingSettings, settings)
        reading = self._reading(settings)
        for name, count in ("max_photos", max_photos), ("folds", folds), ("candidates", candidates):
            if count is not None and count < 1:
                raise SettingsError(f"{flag(name)} must be at least 1.")
        run, chosen = self._asked(task, labels, data, reading, query, gallery, clusters)
        set_decoding(chosen, decoding)
        if candidates:
            chosen.settings = chosen.settings.model_copy(update={"candidates": candidates})
        rows = run._read(data, chosen, run._needs(chosen, with_targets=True), reading, split)
        if max_photos:
            first = {picture.digest for picture in distinct_pictures(rows)[:max_photos]}
            rows = [row for row in rows if all(picture.digest in first for picture in row.example.pictures)]
        refuse_if_too_bad(rows)
        if chosen.labels.names and not score_unknown_labels:
            refuse_unknown_labels(rows, chosen.labels)
        whole = rows
        rows, corpus, cut = run._extract(only(rows, asked_modalities(chosen)), shared=True, task=chosen)
        used = (before for before, row in zip(whole, rows, strict=True) if not row.fault)
        if seen := count_seen(used, self._trained_inputs()):
            log.warning(
                f"{seen:,} of these {len(corpus):,} rows were trained on, or their photos were, which "
                "flatters the scores. `--split val` takes the rows that training held out."
            )
        skip_unknowable(chosen, corpus, run.config.architecture.region_classes)
        counts = {"rows": len(corpus), "skipped_rows": len(rows) - len(corpus), "cut_rows": cut}
        return mean_scores(chosen, run.model, corpus, folds or 1) | counts | {"rows_seen_in_training": seen}

    def predict(
        self,
        data: Data = None,
        *,
        image: Any = None,
        text: str | None = None,
        table: Mapping[str, Any] | None = None,
        video: Any = None,
        audio: Any = None,
        tags: Sequence[str] | None = None,
        context: str | None = None,
        choices: Sequence[Any] | None = None,
        boxes: Sequence[Sequence[float]] | None = None,
        mentions: Sequence[Mapping[str, Any]] | None = None,
        span: str | Sequence[int] | None = None,
        triple: str | Sequence[str] | None = None,
        task: str | None = None,
        query: Modalities | None = None,
        gallery: Modalities | None = None,
        clusters: int | None = None,
        labels: Sequence[str] | None = None,
        split: str | None = None,
        **settings: Any,
    ) -> Any:
        """One prediction for `image`, `text` and so on; or a list, one for each row of `data`.

        A file is a path or bytes, and an image may also be a PIL image or an array. A row of `data` that
        cannot be read keeps its place in the list, with an `error`. `labels` are a zero-shot model's classes.
        A run that writes also takes the fields of `DecodingSettings`, such as `beams` and `require`.
        """
        decoding = take_settings(DecodingSettings, settings)
        reading = self._reading(settings)
        question = {
            "context": context,
            "choices": choices,
            "boxes": boxes,
            "mentions": mentions,
            "span": span,
        }
        given = one_or_the_other(
            data,
            image=image,
            text=text,
            table=table,
            video=video,
            audio=audio,
            tags=tags,
            triple=triple,
            **question,
        )
        task = task or (self.config.new_task().predicts_as if clusters is None else None)
        run, chosen = self._asked(task, labels, None if given else data, reading, query, gallery, clusters)
        set_decoding(chosen, decoding)
        needs = run._needs(chosen, with_targets=False)
        if given:
            return run._answer(given, needs, reading, partial(chosen.predict, run.model), chosen)
        rows = only(run._read(data, chosen, needs, reading, split or "all"), asked_modalities(chosen))
        rows, corpus, _ = run._extract(rows, True, chosen)
        answers = iter(chosen.predict(run.model, corpus))
        return [heading(row) | ({"error": row.complaint} if row.fault else next(answers)) for row in rows]

    def predict_each(self, inputs: Sequence[Mapping[str, Any]], **options: Any) -> list[Answer]:
        """`predict(**each, **options)` for each input, in one batch. A bad one gets an `error`."""
        return self.predict(Inputs(inputs), **options)

    def embed(
        self,
        data: Data = None,
        *,
        image: Any = None,
        text: str | None = None,
        table: Mapping[str, Any] | None = None,
        video: Any = None,
        audio: Any = None,
        of: Modalities = "joint",
        split: str | None = None,
        **settings: Any,
    ) -> Any:
        """A unit vector `of` some modalities, or of all that there are (joint), as a NumPy array.

        For `data`, a list with each row's `id` and `vector`, or its `error`.
        """
        roles = tuple(readable(self.config) if of == "joint" else named_modalities(self.config, of, "of"))
        reading = self._reading(settings, of_photos="image" in roles)
        given = one_or_the_other(data, image=image, text=text, table=table, video=video, audio=audio)
        beside = ("tags",) * (of == "joint" and self.extractor.gives_tags) + ("video",) * ("audio" in roles)
        needs = Needs(optional=roles, welcome=beside)
        # A model with an encoder for each modality has vectors of any of them, aligned or not.
        if (across := of != "joint") and "modalities" not in self.config.offers:
            require_alignment(self.model)

        def vectors_of(corpus: Corpus) -> list[Answer]:
            return [{"vector": vector} for vector in self.model.row_vectors(corpus, across).numpy()]

        if given:
            answer = self._answer(given, needs, reading, vectors_of, roles=roles)
            return answer["vector"] if given.is_sole else answer
        rows = self._read(data, self.config.new_task(), needs, reading, split or "all")
        rows, corpus, _ = self._extract(only(rows, roles), shared=True)
        vectors = iter(vectors_of(corpus))
        return [
            {"id": row.id} | ({"vector": None, "error": row.complaint} if row.fault else next(vectors))
            for row in rows
        ]

    def embed_each(self, inputs: Sequence[Mapping[str, Any]], **options: Any) -> list[Answer]:
        """The `vector` of each input, in one batch; or its `error`."""
        return self.embed(Inputs(inputs), **options)

    def draw(
        self,
        image: Any,
        *,
        word: str | None = None,
        task: str | None = None,
        found: Answer | None = None,
        **inputs: Any,
    ) -> Image.Image:
        """The photo with the boxes that `predict` finds or `found`; and a heat map for a `word` of `text`."""
        reading = self._reading({name: inputs[name] for name in inputs.keys() & TableSettings.model_fields})
        run = self._part(task) if self.config.parts else self
        chosen, photo = run.config.new_task(), image[0] if isinstance(image, list | tuple) else image
        heat, has_boxes = None, isinstance(chosen, Grounding | Relations)
        if word is not None:
            given = {"image": photo, "text": inputs.get("text"), "span": word, "boxes": inputs.get("boxes")}
            row = one_row(
                given, Needs(required=("image", "text", "span"), optional=("boxes",), sizes=True), reading
            )
            heat = heat_of(run.model, chosen, run._extract([row], False, chosen)[1])
        elif not has_boxes:
            raise SettingsError(
                f"{chosen.name} finds no boxes to draw. Name a --word of the text for a heat map."
            )
        prediction = (found or run.predict(image=image, **inputs)) if has_boxes else {}
        return drawing.draw(Path(photo) if isinstance(photo, str) else photo, prediction, heat)

    def regions(self, image: Any) -> list[dict[str, Any]]:
        """What the model looks at in a photo: boxes in pixels, of regions with their tags or of patches."""
        row = one_row({"image": image}, Needs(required=("image",)), self._reading({}))
        [row], corpus, _ = self._extract([row], shared=False)
        picture = row.example.pictures[0]
        regions, size = corpus.store.photo(picture.digest), photos.decode(picture.source).size
        names = self.extractor.class_names
        return [
            {
                "box": (box.astype(float) * (size * 2)).tolist(),
                "tag": names[each.argmax()] if each.any() else None,
            }
            for box, each in zip(regions.boxes, regions.classes, strict=True)
        ]

    def answering(self, task: str | None = None, labels: Sequence[str] | None = None) -> "tuple[Run, Task]":
        """The run, or the part of it, that `predict` would answer with; and its task."""
        task = task or self.config.new_task().predicts_as
        return self._asked(task, labels, None, TableSettings(), None, None, None)

    def _trained_inputs(self) -> set[str]:
        return self.folder.read_trained_inputs()

    def _reading(self, given: Mapping[str, Any], of_photos: bool = True) -> TableSettings:
        reading = read_settings(TableSettings, given)
        trained = self.config.settings
        reading = reading.with_defaults(separator=trained.separator, fact_count=trained.fact_count)
        if trained.facts:
            reading = reading.with_defaults(facts=str(self.folder.facts))
        if of_photos:
            self.extractor.read_from(reading)
        return reading

    def _part(self, name: str | None) -> "Run":
        """One task of a mixture, as a run of its own."""
        name, part = part_for(self.config, name), copy.copy(self)
        part.config, part.model, part.tokenizer = (
            self.config.part(name),
            self.model.part(name),
            self.tokenizer,
        )
        return part

    def _asked(
        self,
        task: str | None,
        labels: Sequence[str] | None,
        data: Data,
        reading: TableSettings,
        query: Modalities | None,
        gallery: Modalities | None,
        clusters: int | None,
    ) -> "tuple[Run, Task]":
        run = self
        if self.config.parts and task != Cluster.name and clusters is None:
            run, task = self._part(task), None
        on_vectors = None if labels else task_on_vectors(run.config, task, query, gallery, clusters)
        return (run, on_vectors) if on_vectors else run._for(task, labels, data, reading)

    def _for(
        self, task: str | None, labels: Sequence[str] | None, data: Data, reading: TableSettings
    ) -> "tuple[Run, Task]":
        """The run that answers this request, and its task."""
        chosen = self.config.new_task(find_task(task or self.config.task).name)
        if labels:
            raise SettingsError("--labels is for classifying zero-shot, with a hub id in place of the run.")
        if not any(objective.head in self.config.heads for objective in chosen.objectives()):
            command = f"finetune DATA --task {chosen.name}" if chosen.name != "pretrain" else "pretrain DATA"
            raise RunError(
                f"{self.path} never trained a head for {chosen.name}; it has: {listing(self.config.heads)}. "
                f"Train one with `chiasm {command} --model {self.path} --out NEW`."
            )
        return self, chosen

    def _needs(self, task: Task, with_targets: bool) -> Needs:
        return needs_of(self.config, task, with_targets)

    def _read(
        self, data: Data, task: Task, needs: Needs, reading: TableSettings, split: str | None
    ) -> list[Row]:
        trained = self.config.settings
        rows = read_rows(data, needs, reading, trained.column, narrow=partial(narrow_to_split, split)).all

        def as_trained() -> list[Row]:
            """From the columns that training read, whichever this request does."""
            whole = needs  # If some are marked `val`, nothing was held out, and no label is needed.
            if not (self.config.parts or any(row.split == "val" for row in rows)):
                whole = needs_of(self.config, self.config.new_task(), with_targets=True)
                whole = replace(
                    whole, welcome=tuple(role for role in whole.welcome if role in self.config.sources)
                )
            if whole == needs and not trained.group_by:
                return assign_splits(rows, trained)
            again = read_rows(data, whole, reading, trained.column, trained.group_by).all
            splits = {(row.place, row.id): row.split for row in assign_splits(again, trained)}
            return [replace(row, split=splits.get((row.place, row.id), row.split)) for row in rows]

        return select_split(rows, split, as_trained)

    def _store(self, rows: Sequence[Row], shared: bool) -> Store:
        return Store(self.extractor, shared)

    def _answer(
        self,
        given: Inputs,
        needs: Needs,
        reading: TableSettings,
        compute: Callable[[Corpus], Sequence[Answer]],
        task: Task | None = None,
        roles: Sequence[str] = (),
    ) -> Any:
        needs_no_features = task and self.model.body.runs_own_cnn
        store = Store(self.extractor.without_backbone() if needs_no_features else self.extractor, False)
        return given.answer(
            needs,
            reading,
            lambda rows: store.fill(only(rows, roles)),
            lambda rows: compute(self._corpus(rows, store, task)[0]),
        )

    def _extract(
        self, rows: Sequence[Row], shared: bool, task: Task | None = None
    ) -> tuple[list[Row], Corpus, int]:
        """The rows with the faults that extraction found, the good ones as a corpus, and how many are cut.

        An input given on its own is not `shared`: it is not written to the cache.
        """
        _, store = self.model, self._store(rows, shared)  # Damaged weights are told before the long part.
        rows = store.fill(rows)
        if not shared and rows[0].fault:
            raise DataError(f"Cannot use the input: {rows[0].fault}.")
        return rows, *self._corpus(leave_out_bad(rows)[0], store, task)

    def _corpus(self, rows: Sequence[Row], store: Store, task: Task | None) -> tuple[Corpus, int]:
        corpus = Corpus(rows, self.tokenizer, store, not task or task.reads_text_tower).extracted()
        if (
            self.extractor.gives_tags
            and any(corpus.digests)
            and not any(map(corpus.tags_of, corpus.own_pairs()))
        ):
            log.warning("This model reads tags, and these photos have none. Give them in a `tags` column.")
        return corpus, self.model.report_text_losses(corpus)
