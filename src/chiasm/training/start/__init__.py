"""Where a new run starts: from a text encoder and regions, from two towers, or from an earlier run."""

from pathlib import Path

from chiasm.config import Settings, flag
from chiasm.encoders import hub
from chiasm.errors import SettingsError, suggest
from chiasm.models import MODELS
from chiasm.runs.folder import RunFolder
from chiasm.training.start.base import Start
from chiasm.training.start.regions import FromRegions
from chiasm.training.start.run import FromRun
from chiasm.training.start.towers import FromTowers

__all__ = ["Start", "start_kind"]

_OF_FIVE_MODALITIES = ("missing", "modality_weights", "query", "gallery")  # The run fixes the model's others.


def start_kind(settings: Settings) -> type[Start]:
    is_run = RunFolder(Path(settings.model).expanduser()).is_run()
    kinds = {name: FromTowers if "towers" in model.offers else FromRegions for name, model in MODELS.items()}
    if settings.model in MODELS:
        if is_run and "model" in settings.model_fields_set:
            raise SettingsError(
                f"--model {settings.model} is both a model's name and a run here. "
                f"Write ./{settings.model} for the run, or rename it."
            )
        chosen = kinds[settings.model]
    elif is_run:
        of_five = [name for name in _OF_FIVE_MODALITIES if getattr(settings, name) is not None]
        if of_five and "modalities" not in FromRun.offers(settings):
            raise SettingsError(f"{settings.model} has no use for {flag(of_five[0])}. A scale model has.")
        return FromRun
    elif hub.may_name_model(settings.model):
        chosen = FromTowers
    else:
        hint = suggest(settings.model, MODELS)
        raise SettingsError(f"--model {settings.model} is neither a model's name nor a run folder. {hint}")
    if settings.adapt:
        raise SettingsError("--adapt is for a run, given as --model. A new model takes any extractor.")
    usable = {
        *chosen.own_settings,
        *(MODELS[settings.model].own_settings if settings.model in MODELS else ()),
    }
    for other, kind in kinds.items():
        theirs = (*kind.own_settings, *MODELS[other].own_settings)
        if foreign := [name for name in theirs if name not in usable and getattr(settings, name) is not None]:
            raise SettingsError(f"{settings.model} has no use for {flag(foreign[0])}. --model {other} has.")
    return chosen
