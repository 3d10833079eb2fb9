"""A score for each kind of example, under flat keys."""

import re
from collections.abc import Iterable

from chiasm.metrics.groups import group_means


def breakdown(prefix: str, scores: Iterable[float], kinds: Iterable[str | None]) -> dict[str, float]:
    """With "accuracy", the kind "yes/no" gives `accuracy_yes_no`. Examples of no kind are left out."""
    means = group_means(scores, (kind or "" for kind in kinds))
    return {re.sub(r"\W+", "_", f"{prefix}_{kind}"): means[kind] for kind in sorted(means) if kind}
