"""Which model made an index. It is known by its content, so it may move but not change."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from chiasm.config import PathLike
from chiasm.errors import RunError
from chiasm.files import stamp

if TYPE_CHECKING:
    from chiasm.runs.run import Run

_AFRESH = "`chiasm index DATA --out INDEX --model MODEL --overwrite` embeds the items again."


class Pin(BaseModel, frozen=True, extra="forbid"):
    name: str  # a hub id, or `folder`
    folder: str  # where its files lay
    beside: str  # the same from the index, for when the two move together
    digest: str
    stamps: dict[str, str]  # of the files behind the digest

    def is_untouched(self) -> bool:
        return all(stamp(Path(self.folder, name)) == old for name, old in self.stamps.items())

    def is_named(self, model: "Run | PathLike | None") -> bool:
        """Whether `model` asks for no other than this one, as far as can be told without opening it."""
        if not isinstance(model, str | os.PathLike):
            return model is None
        return os.fspath(model) == self.name or Path(model).expanduser().resolve() == Path(self.folder)


def open_model(model: "Run | PathLike | None", hardware: dict[str, Any]) -> "Run":
    """By default the default model's towers, zero-shot."""
    from chiasm.models.sizes import TOWERS_PRESETS
    from chiasm.runs.run import Run
    from chiasm.runs.verbs import load

    if isinstance(model, Run):
        return load(model.path, **hardware) if hardware else model
    return load(model or TOWERS_PRESETS["small"].towers, **hardware)


def pin_of(run: "Run", index: Path) -> Pin:
    from chiasm.encoders import hub
    from chiasm.encoders.extractor import digest_files
    from chiasm.runs.zero_shot import ZeroShot

    if isinstance(run, ZeroShot):
        folder, digest = run.extractor.folder, run.extractor.config.files_digest
        files = hub.model_files(folder)
    else:  # Its config holds the digest of its extractor's files, which is checked when they load.
        _ = run.model  # Now, so that the weights in use are the ones that were hashed.
        files = [run.folder.config, run.folder.weights, *run.folder.tokenizer.glob("*.json")]
        folder, digest = run.path, digest_files(files)
    place, base = folder.resolve(), index.resolve()
    return Pin(
        name=str(place) if run.path.expanduser().exists() else run.path.as_posix(),
        folder=str(place),
        beside=os.path.relpath(place, base) if place.anchor == base.anchor else str(place),
        digest=digest,
        stamps={path.relative_to(folder).as_posix(): stamp(path) for path in files},
    )


def open_pinned(
    pin: Pin, index: Path, model: "Run | PathLike | None", hardware: dict[str, Any]
) -> "tuple[Run, Pin]":
    """The index's model, from where it was or from `model`; and where it is now."""
    is_named, found = pin.is_named(model), None
    for place in _places(pin, index) if is_named else [model]:
        run = open_model(place, hardware)
        if (found := pin_of(run, index)).digest == pin.digest:
            return run, found.model_copy(update={"name": pin.name}) if found.folder == pin.folder else found
    if found is None:
        raise RunError(
            f"{index} was made by {pin.name}, which is no longer there. Say where it is now with --model."
        )
    if is_named or found.name == pin.name:
        raise RunError(
            f"{pin.name} has been retrained or replaced since it made {index}, so their vectors cannot be "
            f"compared. Name a copy of the old one with --model, or {_AFRESH}"
        )
    raise RunError(
        f"{index} was made by {pin.name}, and cannot take vectors from another model, {found.name}. "
        f"Leave --model out, or {_AFRESH}"
    )


def _places(pin: Pin, index: Path) -> list[str]:
    """A hub id is the last resort: asking the hub takes time, and it may have a newer revision."""
    folders = dict.fromkeys([Path(pin.folder), (index / pin.beside).resolve()])
    whole = [str(folder) for folder in folders if all((folder / name).is_file() for name in pin.stamps)]
    return whole if whole or Path(pin.name).is_absolute() else [pin.name]
