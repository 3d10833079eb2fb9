"""The files of one export: their names, and how they take the place of an earlier export's."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from chiasm.encoders.extractor import digest_files
from chiasm.errors import SettingsError, listing

COMPANIONS = "files"  # In the model's metadata: the digest of each other file, by its name.


class ExportFiles:
    def __init__(self, model: Path) -> None:
        self.model = model
        self.weights = model.with_name(f"{model.name}.data")
        self.tokenizer = model.with_suffix(".tokenizer.json")
        self.image, self.text, self.regions = (
            model.with_suffix(f".{n}.onnx") for n in ("image", "text", "regions")
        )

    @property
    def companions(self) -> list[Path]:
        """Those that exist."""
        paths = self.weights, self.tokenizer, self.image, self.text, self.regions
        return [path for path in paths if path.exists()]

    def digests(self) -> dict[str, str]:
        return {path.name: digest_files([path]) if path.is_file() else "" for path in self.companions}

    def require_free(self) -> None:
        """The user named the model's file. The others may go only if that file's export wrote them so."""
        if self.model.suffix.lower() != ".onnx" or self.model.is_dir():
            raise SettingsError(f"Cannot write {self.model}: name a file that ends in .onnx.")
        recorded = self._recorded()
        if others := [name for name, digest in self.digests().items() if recorded.get(name) != digest]:
            raise SettingsError(
                f"Exporting to {self.model} would replace {listing(others)} beside it. "
                "Choose another name, or move what is in the way."
            )

    @contextmanager
    def staged(self) -> Iterator["ExportFiles"]:
        """Yield files to write, which take the place of these if the block ends well."""
        self.model.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", self.model.parent) as folder:
            yield (new := ExportFiles(Path(folder) / self.model.name))
            self.require_free()
            # The model goes first and comes last, so that it never stands beside another's weights.
            for path in (self.model, *self.companions):
                path.unlink(missing_ok=True)
            for path in (*new.companions, new.model):
                path.replace(self.model.with_name(path.name))

    def _recorded(self) -> dict[str, str]:
        try:
            metadata = onnx.load(self.model, "protobuf", load_external_data=False).metadata_props
            return dict(*(json.loads(entry.value) for entry in metadata if entry.key == COMPANIONS))
        except (OSError, DecodeError, ValueError, TypeError):  # There is none, or it is not ours.
            return {}
