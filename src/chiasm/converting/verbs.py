"""`convert`: from an official checkpoint to a run folder."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from chiasm.config import HardwareSettings, PathLike, read_settings
from chiasm.console import log
from chiasm.converting import oscar, scale, soho, vilbert, visualbert, vl_bert
from chiasm.converting.answering import choose_labels, choose_task
from chiasm.converting.checkpoint import Checkpoint
from chiasm.converting.conversion import Conversion
from chiasm.converting.facts import Facts
from chiasm.converting.vocabulary import read_labels
from chiasm.converting.writing import write_run
from chiasm.encoders.stored import StoredConfig
from chiasm.errors import SettingsError, suggest
from chiasm.nn.hardware import choose_hardware
from chiasm.runs.folder import RunFolder
from chiasm.runs.run import Run
from chiasm.training.destination import check_destination, claim, staging

# Each family's model, and the reader of its layout.
FAMILIES: dict[str, tuple[str, Callable[[Conversion], None]]] = {
    "visualbert": ("visualbert", visualbert.convert),
    "vl-bert": ("vl-bert", vl_bert.convert),
    "vilbert": ("vilbert", vilbert.convert),
    "oscar": ("oscar", oscar.convert),
    "vinvl": ("oscar", oscar.convert),
    "soho": ("soho", soho.convert),
    "scale": ("scale", scale.convert),
}


def convert(
    family: str,
    checkpoint: PathLike,
    *,
    out: PathLike,
    task: str | None = None,
    labels: PathLike | Sequence[str] | None = None,
    config: PathLike | None = None,
    features_from: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Make a run of an official checkpoint: its file, or its folder. Takes `device` and `precision`.

    `task` picks the head that answers, and `labels` (names, or a file of them) name its classes.
    `config` is the checkpoint's own config file. `features_from` names the extractor that it was trained on.
    """
    if family not in FAMILIES:
        raise SettingsError(f"Unknown family {family!r}. {suggest(family, FAMILIES)}")
    (model, read_layout), hardware = FAMILIES[family], read_settings(HardwareSettings, settings)
    source, folder = _path(checkpoint), RunFolder(_path(out))
    names = read_labels(_path(labels)) if isinstance(labels, str | os.PathLike) else labels
    with claim(folder):
        check_destination(folder, overwrite, [source, source.parent])
        tensors = Checkpoint(source, family)
        made = Conversion(tensors, Facts(tensors, _path(config) if config else None))
        read_layout(made)
        tensors.require_all_taken()
        _name_extractor(made, features_from)
        chosen = choose_task(made, task)
        with staging(folder) as staged:
            write_run(staged, made, model, chosen, choose_labels(made, names), choose_hardware(hardware))
    return Run(folder.path, hardware)


def _path(given: PathLike) -> Path:
    return Path(given).expanduser()


def _name_extractor(made: Conversion, name: str | None) -> None:
    if not isinstance(extractor := made.extractor, StoredConfig):
        if name:
            raise SettingsError("This checkpoint reads raw photos, so it has no use for --features-from.")
    elif name:
        made.extractor = extractor.model_copy(update={"made_by": name, "published": True})
    elif not extractor.published:
        log.warning(
            f"This model saw photos through {extractor.made_by}, which is not converted. "
            "It cannot answer until `chiasm finetune DATA --model RUN --adapt` gives it another extractor."
        )
