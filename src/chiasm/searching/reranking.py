"""The second stage of a search: a run's fusion layers read the query beside each of the best items."""

from collections.abc import Mapping, Sequence
from typing import Any

from chiasm.config import TableSettings
from chiasm.console import log
from chiasm.data.columns import Needs
from chiasm.data.rows import leave_out_bad, read_rows
from chiasm.encoders.cache import MemoryShelf
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.store import Store
from chiasm.errors import RunError, SettingsError
from chiasm.objectives.match import Match
from chiasm.runs.run import Run
from chiasm.tasks.retrieval import Retrieval


class Reranker:
    def __init__(self, run: Run) -> None:
        is_part = Retrieval.name in run.config.parts
        config = run.config.part(Retrieval.name) if is_part else run.config
        if Match.head not in config.heads or "modalities" in config.offers:
            raise RunError(
                f"{run.path} has no fusion layers that match a text with a photo, so it cannot --rerank. "
                "`chiasm finetune DATA --task retrieval` trains them."
            )
        run.extractor.read_from(TableSettings())
        self.run, self.task, self.candidates = (
            run,
            config.new_task(Retrieval.name),
            config.settings.candidates,
        )
        self.network = run.model.part(Retrieval.name) if is_part else run.model
        self.needs = Needs(required=("image", "text"), welcome=("tags",) * ("tags" in config.offers))
        if not self.network.blend.fusion:
            log.warning(
                f"Validation gave the fusion layers of {run.path} no weight, so its towers rank alone."
            )

    def reorder(
        self,
        query: Mapping[str, Any],
        of: Sequence[str],
        results: list[dict[str, Any]],
        items: Sequence[Mapping[str, Any]],
    ) -> list[dict[str, Any]]:
        """With the chances that `predict` gives as scores. An item that can no longer be read is left out."""
        by_text = list(query) == ["text"] and "image" in of
        if not (by_text or (list(query) == ["image"] and "text" in of)):
            raise SettingsError(
                "--rerank matches texts with photos. Search photos by words, or texts by an --image."
            )
        if not results:
            return results
        pairs = [{**item, **query} if by_text else {"text": item["text"], **query} for item in items]
        # The items' patches are worth keeping for the next search. A query is not.
        store = Store(self.run.extractor, shared=by_text)
        store.texts = MemoryShelf()
        rows = store.fill(read_rows(pairs, self.needs, TableSettings()).all)
        corpus = Corpus(leave_out_bad(rows)[0], self.run.tokenizer, store).extracted()
        answers = iter(self.task.predict(self.network, corpus))
        readable = (result for result, row in zip(results, rows, strict=True) if not row.fault)
        return sorted(
            (each | {"score": next(answers)["score"]} for each in readable), key=lambda r: -r["score"]
        )
