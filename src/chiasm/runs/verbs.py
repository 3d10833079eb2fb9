"""Opening a run or a pretrained model by name, and using it in one call."""

from pathlib import Path
from typing import Any

from chiasm.config import HardwareSettings, PathLike, read_settings
from chiasm.data.tables import Data
from chiasm.encoders import hub
from chiasm.runs.folder import RunFolder
from chiasm.runs.run import Run
from chiasm.runs.zero_shot import ZeroShot


def load(run: PathLike, **settings: Any) -> Run:
    """Open a run folder; or a SigLIP or CLIP hub id or folder, zero-shot. Takes `device` and `precision`."""
    hardware = read_settings(HardwareSettings, settings)
    if not RunFolder(Path(run).expanduser()).is_run() and hub.may_name_model(str(run)):
        return ZeroShot(str(run), hardware)
    return Run(run, hardware)


def evaluate(run: Run | PathLike, data: Data, **options: Any) -> dict[str, float]:
    """`load(run).evaluate(data)`, with the options of both."""
    return _opened(run, options).evaluate(data, **options)


def predict(run: Run | PathLike, data: Data = None, **options: Any) -> Any:
    """`load(run).predict(data)`, with the options of both."""
    return _opened(run, options).predict(data, **options)


def embed(run: Run | PathLike, data: Data = None, **options: Any) -> Any:
    """`load(run).embed(data)`, with the options of both."""
    return _opened(run, options).embed(data, **options)


def _opened(run: Run | PathLike, options: dict[str, Any]) -> Run:
    """Takes the hardware settings out of `options`."""
    hardware = {name: options.pop(name) for name in HardwareSettings.model_fields if name in options}
    if isinstance(run, Run):
        return load(run.path, **hardware) if hardware else run
    return load(run, **hardware)
