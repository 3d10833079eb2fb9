"""For each question, the facts of a user's table that are most like it."""

from dataclasses import replace

import numpy as np

from chiasm.config import TableSettings
from chiasm.data.cells import one_text
from chiasm.data.examples import Row
from chiasm.data.tables import read_table
from chiasm.errors import DataError

DEFAULT_FACT_COUNT = 3

_SCORES_AT_ONCE = 1 << 24


def read_facts(settings: TableSettings) -> list[str]:
    """The `fact` column; or else each row's cells in order, as a subject, a relation and an object are."""
    table, facts = read_table(settings.facts, {"fact", "subject"}, settings.encoding), []
    keys = ["fact"] if "fact" in table.columns else [key for key in table.columns if key != "id"]
    for record in table.records:
        try:
            if record.fault:
                raise DataError(record.fault)
            facts.append(" ".join(filter(None, (one_text(record.cells.get(key), "fact") for key in keys))))
        except DataError as error:
            raise DataError(f"{table.name}, {record.place}: {error}.") from None
    if not any(facts):
        raise DataError(f"{table.name} holds no facts.")
    return list(dict.fromkeys(filter(None, facts)))


def with_facts(rows: list[Row], settings: TableSettings) -> list[Row]:
    """By TF-IDF over runs of characters, which needs no word breaks. The likest comes first."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    facts, count = read_facts(settings), settings.fact_count or DEFAULT_FACT_COUNT
    vectoriser = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True, dtype=np.float32)
    known, step, done = vectoriser.fit_transform(facts).T.tocsr(), max(_SCORES_AT_ONCE // len(facts), 1), []
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        asked = [" ".join([row.example.text, *row.example.question.entities]) for row in some]
        for row, scores in zip(some, (vectoriser.transform(asked) @ known).toarray(), strict=True):
            least = max(np.partition(scores, -min(count, len(facts)))[-min(count, len(facts))], 1e-9)
            best = sorted(np.flatnonzero(scores >= least), key=lambda n: (-scores[n], facts[n]))[:count]
            question = row.example.question
            context = "; ".join(filter(None, [*(facts[n] for n in best), question.context]))
            done.append(
                replace(row, example=replace(row.example, question=replace(question, context=context)))
            )
    return done
