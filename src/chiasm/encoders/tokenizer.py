"""Text to word-piece ids, and the `[CLS] A [SEP] B [SEP]` frame around them."""

import copy
import json
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import tokenizers

from chiasm.encoders.hub import loading, quiet_transformers
from chiasm.files import write_json
from chiasm.metrics.caption_words import UNSPACED

TOLERABLE_UNKNOWN_SHARE = 0.01

_MOST_LEARNT_WORDS = 8000
_ALWAYS_KNOWN = string.ascii_lowercase + string.digits + string.punctuation


@dataclass(frozen=True)
class SpecialIds:
    start: int
    end: int
    mask: int
    unknown: int


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, special: SpecialIds) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # "[SEP]" in a user's caption is just text.
        self._backend, self.special = backend, special
        self.size = backend.get_vocab_size()
        self._joined: dict[tuple[int, int], bool] = {}

    @classmethod
    def pretrained(cls, folder: Path, source: str) -> "Tokenizer":
        with loading(source, "text encoder"), quiet_transformers():
            from transformers import AutoTokenizer

            theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            ids = (theirs.cls_token_id, theirs.sep_token_id, theirs.mask_token_id, theirs.unk_token_id)
            if None in ids:
                raise ValueError("its tokenizer lacks BERT's start, end or mask token.")
            return cls(theirs.backend_tokenizer, SpecialIds(*ids))

    @classmethod
    def of_towers(cls, folder: Path) -> tuple["Tokenizer", tuple[int, ...], int]:
        """A two-tower checkpoint's own; the ids that it puts around a text; and its padding id."""
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        # SigLIP 2 was trained on lower case, which its file does not say.
        steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *steps])
        backend.no_padding()
        marks = tuple(backend.encode("").ids)
        names = json.loads((folder / "tokenizer_config.json").read_bytes())
        padding, unknown = (
            backend.token_to_id(name if isinstance(name, str) else name["content"])
            for name in (names["pad_token"], names["unk_token"])
        )
        if not marks or padding is None or unknown is None:
            raise ValueError("its tokenizer lacks an end, padding or unknown token.")
        # A fusion stack's own marks, which no text can spell.
        size = backend.get_vocab_size()
        return cls(backend, SpecialIds(size, size + 1, size + 2, unknown)), marks, padding

    @classmethod
    def learn(cls, texts: Iterable[str]) -> "Tokenizer":
        """The commonest words whole, and every character, so that other words are spelt out."""
        normalizer = tokenizers.normalizers.BertNormalizer(strip_accents=False)
        splitter = tokenizers.pre_tokenizers.BertPreTokenizer()
        counts = Counter(
            word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
        )
        letters = sorted({letter for word in counts for letter in word} | set(_ALWAYS_KNOWN))
        words = sorted(counts, key=lambda word: (-counts[word], word))[:_MOST_LEARNT_WORDS]
        special = ["[CLS]", "[SEP]", "[MASK]", "[UNK]"]
        pieces = dict.fromkeys([*special, *words, *letters, *(f"##{letter}" for letter in letters)])
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
        backend.normalizer, backend.pre_tokenizer = normalizer, splitter
        backend.decoder = tokenizers.decoders.WordPiece()
        return cls(backend, SpecialIds(*range(len(special))))

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        with loading(str(folder), "tokenizer"):
            special = SpecialIds(**json.loads((folder / "special_ids.json").read_bytes()))
            return cls(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), special)

    def save(self, folder: Path) -> None:
        write_json(folder / "special_ids.json", asdict(self.special))
        self._backend.save(str(folder / "tokenizer.json"), pretty=False)

    def save_padding(self, path: Path) -> None:
        """For `tokenizers` alone: one file that gives `encode`'s pieces, padded to the longest."""
        backend = copy.copy(self._backend)
        backend.post_processor = tokenizers.processors.Sequence([])
        backend.enable_padding(
            pad_id=self.special.unknown, pad_token=backend.id_to_token(self.special.unknown)
        )
        backend.save(str(path), pretty=False)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def pieces_of(self, text: str, spans: Iterable[tuple[int, int]]) -> list[np.ndarray]:
        """For each span of characters, the places of the pieces that overlap it."""
        starts, ends = np.array(self._backend.encode(text, add_special_tokens=False).offsets).reshape(-1, 2).T
        return [np.flatnonzero((starts < end) & (ends > start)) for start, end in spans]

    def written_pieces(self, texts: Sequence[str]) -> list[list[tuple[str, int]]]:
        """Each piece as the text has it, with any space before it, and its id. Joined, they give the text."""
        found = []
        for text, encoding in zip(
            texts, self._backend.encode_batch(list(texts), add_special_tokens=False), strict=True
        ):
            # Of pieces that share a character, such as its bytes, the last stands for all.
            starts = [start for start, _ in encoding.offsets[1:]] + [len(text)]
            ends = {
                end: piece
                for piece, (_, end), following in zip(encoding.ids, encoding.offsets, starts, strict=False)
                if 0 < end <= following
            } or {len(text): self.special.unknown}
            cuts = pairwise([0, *list(ends)[:-1], len(text)])
            found.append([(text[a:b], piece) for (a, b), piece in zip(cuts, ends.values(), strict=True)])
        return found

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(piece) for piece in ids], skip_special_tokens=False).strip()

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        """True at the first piece of each word. A punctuation mark is a word, and so is a Chinese piece."""
        return np.array([True, *(not self._join(*two) for two in pairwise(ids.tolist()))])[: len(ids)]

    def _join(self, first: int, second: int) -> bool:
        """Decoding tells for any tokenizer, however it marks its pieces."""
        if (first, second) not in self._joined:
            left, both = self.decode([first]), self.decode([first, second])
            seam = both[len(left) - 1 : len(left) + 1]
            self._joined[first, second] = len(seam) == 2 and all(map(spells_spaced_words, seam))
        return self._joined[first, second]

    def byte_share(self, texts: Sequence[str]) -> float:
        """Of the pieces. A tokenizer falls back to bytes for a script that its model hardly met."""
        in_bytes = [self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        ids = np.concatenate(self.encode(texts))
        return float(np.isin(ids, [each for each in in_bytes if each is not None]).sum()) / max(len(ids), 1)

    def unknown_share(self, texts: Sequence[str]) -> float:
        """By characters: some tokenizers make one unknown token of a whole Chinese sentence."""
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        unknown = sum(
            end - start
            for encoding in encodings
            for piece, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if piece == self.special.unknown
        )
        return unknown / max(sum(len(text) - text.count(" ") for text in texts), 1)


@lru_cache(maxsize=1 << 16)
def spells_spaced_words(character: str) -> bool:
    """Marks count: they are the vowels of Indic scripts. Where no spaces part the words, pieces must do."""
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced(character)


def is_unspaced(character: str) -> bool:
    """Whether it is of a script that puts no spaces between words."""
    return bool(UNSPACED.match(character))


def framed_length(sentences: Sequence[np.ndarray]) -> int:
    return 1 + sum(len(sentence) + 1 for sentence in sentences)


def frame(sentences: Sequence[np.ndarray], special: SpecialIds, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and segment numbers of framed sentences, the longest cut first to fit `limit`."""
    room = limit - 1 - len(sentences)
    kept = [0] * len(sentences)
    for done, index in enumerate(sorted(range(len(sentences)), key=lambda index: len(sentences[index]))):
        kept[index] = min(len(sentences[index]), room // (len(sentences) - done))
        room -= kept[index]
    ids = np.full(1 + len(sentences) + sum(kept), special.end, np.int64)
    segments = np.zeros_like(ids)
    ids[0], place = special.start, 1
    for segment, (sentence, count) in enumerate(zip(sentences, kept, strict=True)):
        ids[place : place + count] = sentence[:count]
        segments[place:] = min(segment, 1)
        place += count + 1
    return ids, segments
