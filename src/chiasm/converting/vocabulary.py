"""A checkpoint's word pieces, and the names of its classes."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from chiasm.converting.checkpoint import Checkpoint
from chiasm.data.labels import LabelSet
from chiasm.encoders.hub import loading
from chiasm.encoders.tokenizer import SpecialIds, Tokenizer
from chiasm.errors import DataError, first_line

_BERTS = {30522: "google-bert/bert-base-uncased", 21128: "google-bert/bert-base-chinese"}  # by their words
_SPECIAL = ("[CLS]", "[SEP]", "[MASK]", "[UNK]")


def read_tokenizer(checkpoint: Checkpoint, size: int, lower_case: bool) -> Tokenizer:
    path = checkpoint.path.with_name("vocab.txt")
    if not path.is_file():
        if size not in _BERTS:
            raise checkpoint.fault(f"its {size:,} words are not BERT's. Put its vocab.txt beside it")
        with loading(_BERTS[size], "vocabulary of", f"Put its vocab.txt beside {checkpoint.path}."):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(_BERTS[size], "vocab.txt"))
    with loading(str(path), "vocabulary"):
        pieces = tokenizers.models.WordPiece.read_file(str(path))
    if (count := max(pieces.values(), default=-1) + 1) != size:
        raise checkpoint.fault(f"it has {size:,} words, but {path} lists {count:,}")
    if lacking := [piece for piece in _SPECIAL if piece not in pieces]:
        raise checkpoint.fault(f"{path} lacks {lacking[0]}")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lower_case)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return Tokenizer(backend, SpecialIds(*(pieces[piece] for piece in _SPECIAL)))


def read_labels(path: Path) -> list[str]:
    """A JSON list, or one for each line. An empty line counts: VQA's answers include the empty one."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json" and not text.lstrip().startswith('["'):
            return [line.strip() for line in text.rstrip().split("\n")]
        if not isinstance(names := json.loads(text), list):
            raise ValueError("it is not a JSON list")
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read the labels {path}: {first_line(error)}") from None
    return [str(name) for name in names]


def label_set(names: Sequence[str], count: int) -> LabelSet:
    """In the order of the head's outputs. How common each was in training is not stored."""
    if len(names) != count:
        raise DataError(f"The checkpoint's head has {count:,} classes, but there are {len(names):,} labels.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise DataError(f"The label {repeated[0]!r} is listed twice. Each class needs its own name.")
    return LabelSet(names=list(names), shares=[1 / count] * count)
