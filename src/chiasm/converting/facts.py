"""What a checkpoint's tensors cannot tell, from its config files. None of them is ever run."""

import copy
import json
import re
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from chiasm.converting.checkpoint import Checkpoint, read_training_arguments
from chiasm.encoders.hub import loading
from chiasm.errors import RunError

_T = TypeVar("_T")

# A string matches first, so that what looks like a comment inside it stays.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*')
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|,(?=\s*[}\]])')
_PYTHON_FIELD = re.compile(r"\b(decay|num_attention_heads|hidden_dropout_prob)\s*=\s*(\d+(?:\.\d+)?)\s*[,)]")


class Facts:
    """Fields by their innermost name: the families nest them differently, but spell BERT's alike."""

    def __init__(self, checkpoint: Checkpoint, given: Path | None) -> None:
        self._checkpoint, folder, meta = checkpoint, checkpoint.path.parent, checkpoint.meta
        self._fields = _of_python(str(meta.get("config"))) if isinstance(meta, dict) else {}
        beside = ("bert_config.json", *(() if given else ("config.json", "config.yaml")))
        for path in (folder / name for name in beside):
            self._fields |= _read(path) if path.is_file() else {}
        self._fields |= _read(given) if given else {}

    def of_neighbour(self, name: str) -> "Facts":
        """Of another file beside the weights, whose fields would clash with these. It may be absent."""
        other, path = copy.copy(self), self._checkpoint.path.with_name(name)
        other._fields = _read(path) if path.is_file() else {}
        return other

    def of_training(self) -> "Facts":
        """The arguments of the script that trained it, if they were kept."""
        other = copy.copy(self)
        other._fields = read_training_arguments(self._checkpoint)
        return other

    def get(self, name: str, default: _T) -> _T:
        """As the type of `default`."""
        value = self.find(name, type(default))
        return default if value is None else value

    def find(self, name: str, kind: type[_T]) -> _T | None:
        if (value := self._fields.get(name)) is None:
            return None
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError:
            raise self.refusal(name) from None

    def require(self, name: str, value: object) -> None:
        """For a switch that changes the output and leaves no trace in the tensors."""
        if self.get(name, value) != value:
            raise self.refusal(name)

    def refusal(self, name: str) -> RunError:
        return self._checkpoint.fault(f"its config has {name} {self._fields[name]!r}, which does not fit")


def _read(path: Path) -> dict[str, Any]:
    with loading(str(path), "config"):
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".py":
            return _of_python(text)
        if path.suffix in (".yaml", ".yml"):
            content = yaml.safe_load(text)
        else:
            content = json.loads(_STRING_OR_LAST_COMMA.sub(r"\1", _STRING_OR_COMMENT.sub(r"\1", text)))
        if not isinstance(content, dict):
            raise ValueError("it holds no named fields.")
    return _flat(content)


def _flat(block: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for inner in block.values():
        fields |= _flat(inner) if isinstance(inner, dict) else {}
    return fields | block


def _of_python(source: str) -> dict[str, Any]:
    """SOHO's config is a program. The few numbers that matter can be read off its text."""
    return dict(_PYTHON_FIELD.findall(source))
