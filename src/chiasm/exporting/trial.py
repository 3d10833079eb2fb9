"""The written files in ONNX Runtime against the run's own `predict` and `embed`, on made-up rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import tokenizers
import torch
from PIL import Image

from chiasm.data.examples import Example, Question
from chiasm.encoders.corpus import sentences_of
from chiasm.encoders.stored import StoredExtractor
from chiasm.errors import RunError, first_line
from chiasm.exporting.files import ExportFiles
from chiasm.exporting.request import Request
from chiasm.exporting.writing import silenced
from chiasm.tasks import Classify, Vqa

# Chances near 0 or 1 would hide a fault, so their logarithms are compared too.
TOLERANCES = {"chances": 1e-3, "log_chances": 1e-2, "image_vectors": 1e-3, "text_vectors": 1e-3}

_SIZES = (96, 96), (150, 90), (70, 130)
_LEAST_CHANCE = 1e-30

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class _Case:
    photos: tuple[int, ...]
    text: str
    note: str = ""  # for a table's field, or the context


_CASES = (
    _Case((0,), "A red circle, left of a red square"),
    _Case((1,), "what colour is it? [SEP] <eos> 两只狗", "blue"),
    _Case((2, 0), "the green triangle is on the right. " * 80, "one of many words " * 150),
    _Case((), "a photo", "yellow " * 600),
    _Case((2,), ""),
)


def try_out(request: Request, files: ExportFiles) -> dict[str, float]:
    """The largest difference in each output. No batch has the sizes that were traced."""
    errors: dict[str, float] = {}
    with TemporaryDirectory() as folder, silenced("chiasm"):  # It would tell of the texts that it cuts.
        for name, ours, theirs in _Trial(request, files, Path(folder)).pairs():
            errors[name] = float(np.max(np.abs(ours - theirs), initial=errors.get(name, 0)))
    for name, error in errors.items():
        if not error <= TOLERANCES[name]:
            raise RunError(
                f"Cannot export {request.run.path}: in ONNX Runtime its {name} differ from PyTorch's by "
                f"{error:.2g}, where {TOLERANCES[name]} is allowed. Nothing was written."
            )
    return errors


class _Trial:
    def __init__(self, request: Request, files: ExportFiles, folder: Path) -> None:
        self.request, self.files, self.run = request, files, request.run
        self.reading: dict[str, Any] = {}
        self.tags = ["", "", ""]
        self.photos: list[Any] = []
        self.seen: Arrays = {}
        if isinstance(self.run.extractor, StoredExtractor):
            self._invent_features(folder)
        elif request.reads_photos:
            self._invent_photos()

    def pairs(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """An output's name, what ONNX Runtime gave, and what PyTorch did."""
        request, files = self.request, self.files
        cases = [case for case in _CASES if self._fits(case)]
        given = [self._given(case) for case in cases]
        named = {"labels": request.labels} if request.labels else {"task": request.task.name}
        answers = self.run.predict_each(given, **named, **self.reading)
        if fault := next((answer["error"] for answer in answers if "error" in answer), None):
            raise RunError(f"Cannot check the export of {self.run.path}. {fault}")
        # All together, with padding; and the first and the last alone, where axes have one entry or none.
        batches = [slice(None), slice(1), slice(-1, None)]
        feeds = [self._feed(cases[batch]) for batch in batches]
        for batch, found in zip(batches, self._run(files.model, feeds), strict=True):
            yield from self._compare_chances(found, answers[batch])
        if files.image.exists():
            [found] = self._run(files.image, [{"pixels": self.seen["pixels"]}])
            yield "image_vectors", found["image_vectors"], self._vectors("image", self.photos)
        if files.text.exists():
            texts = list(filter(None, map(self._joined, cases)))
            [found] = self._run(files.text, [self._pieces("text", texts)])
            yield "text_vectors", found["text_vectors"], self._vectors("text", texts)

    def _compare_chances(
        self, found: Arrays, answers: Sequence[Mapping[str, Any]]
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        task, logits = self.request.task, torch.from_numpy(found["logits"]).double()
        ours = [
            found["chances"],
            (logits.softmax(1) if self.request.is_exclusive else logits.sigmoid()).numpy(),
        ]
        if isinstance(task, Classify):  # A prediction lists only its likeliest labels.
            key, tops = "answer" if isinstance(task, Vqa) else "label", [each["top"] for each in answers]
            columns = np.array([[task.labels.names.index(each[key]) for each in top] for top in tops])
            ours = [np.take_along_axis(each, columns, 1) for each in ours]
            theirs = np.array([[each["confidence"] for each in top] for top in tops])
        else:
            theirs = np.array([each["score"] for each in answers])
        yield "chances", ours[0], theirs
        yield "log_chances", np.log(ours[1].clip(_LEAST_CHANCE)), np.log(theirs.clip(_LEAST_CHANCE))

    def _fits(self, case: _Case) -> bool:
        given = self._given(case).keys()
        return bool(given - {"tags"}) and given >= self.request.required

    def _example(self, case: _Case) -> Example:
        roles, is_needed = self.request.roles, "table" in self.request.required
        note = case.note.strip() or "plain" * is_needed
        return Example(
            text=case.text.strip() if "text" in roles else "",
            table=(("colour", note), ("size", "12")) if note and "table" in roles else (),
            question=Question(context=note if "context" in roles else ""),
        )

    def _given(self, case: _Case) -> dict[str, Any]:
        example, shown = self._example(case), case.photos if self.request.reads_photos else ()
        given = {
            "image": [self.photos[number] for number in shown],
            "text": example.text,
            "table": dict(example.table),
            "context": example.question.context,
            "tags": self._tags(case).split() if self.reading else None,  # Otherwise it must find the same.
        }
        return {role: value for role, value in given.items() if value}

    def _tags(self, case: _Case) -> str:
        return " ".join(self.tags[number] for number in case.photos)

    def _joined(self, case: _Case) -> str:
        return ". ".join(filter(None, sentences_of(self._example(case))))

    def _feed(self, cases: Sequence[_Case]) -> Arrays:
        most = max(1, *(len(case.photos) for case in cases))
        index = np.array([[*case.photos, *[-1] * most][:most] for case in cases])
        feed = {name: each[: max(index.max(), 0) + 1] for name, each in self.seen.items()}
        examples = list(map(self._example, cases))
        contexts = ["".join(sentences_of(example)[1:]) for example in examples]
        if self.request.table_is_modality:
            contexts = [" ".join(part for field in example.fields for part in field) for example in examples]
        texts = {
            "text": [example.text for example in examples],
            "context": contexts,
            "joined": list(map(self._joined, cases)),
            "tag": list(map(self._tags, cases)),
        }
        for name, some in texts.items() if self.files.tokenizer.exists() else ():
            feed |= self._pieces(name, some)
        return feed | {"photo_index": index}

    def _pieces(self, name: str, texts: list[str]) -> Arrays:
        encodings = self._tokenizer.encode_batch(texts)
        return {
            f"{name}_ids": np.array([each.ids for each in encodings], np.int64),
            f"{name}_mask": np.array([each.attention_mask for each in encodings], np.int64),
        }

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_file(str(self.files.tokenizer))
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _vectors(self, role: str, inputs: Sequence[Any]) -> np.ndarray:
        return np.stack(
            [answer["vector"] for answer in self.run.embed_each([{role: each} for each in inputs])]
        )

    def _run(self, path: Path, feeds: Sequence[Arrays]) -> list[Arrays]:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            inputs, outputs = (
                [each.name for each in side] for side in (session.get_inputs(), session.get_outputs())
            )
            results = [session.run(None, {name: feed[name] for name in inputs}) for feed in feeds]
        except Exception as error:  # Its errors share no narrower base.
            raise RunError(
                f"Cannot export {self.run.path}: ONNX Runtime fails on {path.name}. {first_line(error)}"
            ) from error
        return [dict(zip(outputs, result, strict=True)) for result in results]

    def _invent_photos(self) -> None:
        rng, extractor = np.random.default_rng(0), self.run.extractor
        patchworks = (Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8)) for _ in _SIZES)
        self.photos = [each.resize(size) for each, size in zip(patchworks, _SIZES, strict=True)]
        prepared = list(map(extractor.prepare, self.photos))
        if not self.files.regions.exists():
            self.seen = {"pixels": np.stack(prepared), "photo_sizes": np.array(_SIZES)}
            return
        found = self._run(self.files.regions, [{"photo": each} for each in prepared])
        names = extractor.class_names
        self.tags = [" ".join(dict.fromkeys(names[tag] for tag in each.get("tags", ()))) for each in found]
        self._pad(found)

    def _invent_features(self, folder: Path) -> None:
        """As MMF's files, in a photo of 1 by 1. One has more regions than the model keeps."""
        rng, config = np.random.default_rng(0), self.run.extractor.config
        found = []
        for number, count in enumerate((3, 7, (config.max_regions or 10) + 2)):
            features = rng.random((count, config.width), np.float32)
            boxes = np.sort(rng.random((count, 2, 2), np.float32), 1).reshape(count, 4)
            record: Any = {"features": features, "bbox": boxes, "image_width": 1, "image_height": 1}
            np.save(folder / f"{number}.npy", record)
            found.append({"features": features, "boxes": boxes})
            self.photos.append(f"{number}.jpg")
        self.reading = {"features": [str(folder)], "features_from": config.made_by}
        self.tags = ["dog", "red square", "a blue ball " * 60] if config.gives_tags else self.tags
        self._pad(found)

    def _pad(self, found: Sequence[Arrays]) -> None:
        counts = np.array([len(each["boxes"]) for each in found])
        self.seen = {"region_mask": (np.arange(counts.max()) < counts[:, None]).astype(np.int64)}
        for name in ("features", "boxes"):
            padded = [np.pad(each[name], [(0, counts.max() - len(each[name])), (0, 0)]) for each in found]
            self.seen[f"region_{name}"] = np.stack(padded)
