"""The state of an unfinished training, in one file that is replaced whole."""

from pathlib import Path

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from chiasm.errors import RunError, first_line
from chiasm.runs.folder import write_tensors
from chiasm.tasks.base import Assessment
from chiasm.training.schedule import Schedule
from chiasm.training.step import Stepper


class Point(BaseModel):
    step: int
    values: dict[str, float]


class Progress(BaseModel):
    schedule: Schedule
    step: int = 0  # steps done
    seconds: float = 0.0
    losses: list[Point] = []
    validations: list[Point] = []
    start: dict[str, float] = {}  # its scores
    best_step: int = 0
    best: Assessment | None = None


def save_checkpoint(path: Path, stepper: Stepper, progress: Progress) -> None:
    tensors = {f"weights/{name}": tensor for name, tensor in stepper.network.state_dict().items()}
    for index, state in stepper.optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    write_tensors(path, tensors, {"progress": progress.model_dump_json()})


def load_checkpoint(path: Path, stepper: Stepper) -> Progress:
    parts: dict[str, dict] = {}
    try:
        with safe_open(path, "pt") as file:
            progress = Progress.model_validate_json(file.metadata()["progress"])
            for key in file.keys():  # noqa: SIM118 (it is no mapping)
                owner, _, name = key.partition("/")
                parts.setdefault(owner, {})[name] = file.get_tensor(key).clone()
    except (SafetensorError, ValidationError) as error:
        raise RunError(f"{path} is damaged: {first_line(error)}") from None
    stepper.network.load_state_dict(parts.pop("weights"))
    state = {int(index): values for index, values in parts.items()}
    stepper.optimizer.load_state_dict(stepper.optimizer.state_dict() | {"state": state})
    return progress
