"""One vector for each row."""

import numpy as np
from torch.nn import functional as F

from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.encoders.corpus import Corpus
from chiasm.errors import RunError, SettingsError, suggest
from chiasm.models.network import Network

_NEEDS = {
    "joint": Needs(optional=INPUT_ROLES),
    "image": Needs(required=("image",)),
    "text": Needs(optional=("text", "table")),
}


def needs_of(kind: str) -> Needs:
    if kind not in _NEEDS:
        raise SettingsError(f"--of cannot be {kind!r}. {suggest(kind, _NEEDS)}")
    return _NEEDS[kind]


def require_vectors(network: Network, kind: str) -> None:
    if kind != "joint" and not network.body.space.is_fitted:
        raise RunError(
            f"This run never aligned photos with text, so it has joint vectors but no {kind} ones."
        )


def embed_rows(network: Network, corpus: Corpus, kind: str) -> np.ndarray:
    """[rows, width] of unit length. The rows hold only the inputs that `needs_of(kind)` names."""
    if kind == "joint" and "towers" not in network.body.offers:
        vectors = network.read_by_photo(lambda encoded: encoded.summary, corpus, corpus.own_pairs())
    else:  # A sum stays in the towers' space, so a row that lacks an input compares with one that has both.
        both = network.vectors(corpus)
        vectors = both.texts + both.photos
    return F.normalize(vectors).cpu().numpy()
