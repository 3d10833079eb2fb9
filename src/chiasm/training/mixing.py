"""One step for several tasks: a batch of each that trains at this stage, and their gradients added."""

import torch
from torch import Tensor

from chiasm.config import Settings
from chiasm.encoders.corpus import Corpus
from chiasm.errors import SettingsError, suggest
from chiasm.models.network import Network
from chiasm.tasks.base import Task
from chiasm.tasks.mixture import Mixture
from chiasm.training.step import Stepper


def new_stepper(network: Network, task: Task, corpus: Corpus, settings: Settings) -> Stepper:
    if isinstance(task, Mixture):
        return MixedStepper(network, task, corpus, settings)
    return Stepper(network, task.objectives(), corpus, settings, task.draws_by_photo)


def read_stages(settings: Settings, names: list[str]) -> list[list[str]]:
    stages = [[name.strip() for name in stage.split("+")] for stage in settings.stages or ["+".join(names)]]
    for name in (name for stage in stages for name in stage):
        if name not in names:
            raise SettingsError(f"--stages names {name!r}, which is no --task here. {suggest(name, names)}")
    if idle := [name for name in names if not any(name in stage for stage in stages)]:
        raise SettingsError(f"{idle[0]} is in none of the --stages.")
    return stages


class MixedStepper(Stepper):
    def __init__(self, network: Network, mixture: Mixture, corpus: Corpus, settings: Settings) -> None:
        super().__init__(network, [], corpus, settings.model_copy(update={"mix": None}))
        self.settings, self.stages = settings, read_stages(settings, list(mixture.tasks))
        self.parts: dict[str, Stepper] = {}
        weights = settings.mix or [1.0] * len(mixture.tasks)
        for (name, task, own, rows), weight in zip(mixture.each(network, corpus), weights, strict=True):
            # A task's weight scales its batch too, so that one that counts for little also costs little.
            share = weight / max(weights)
            changes = {"mix": None, "batch_size": max(round(share * (task.settings.batch_size or 1)), 2)}
            changes |= {"accumulate": settings.accumulate} if settings.accumulate else {}
            self.parts[name] = new_stepper(own, task, rows, task.settings.model_copy(update=changes))
            self.parts[name].weight = share
        self.objectives = [each for part in self.parts.values() for each in part.objectives]
        self.batch_size = sum(part.batch_size for part in self.parts.values())

    @property
    def loss_names(self) -> list[str]:
        return [f"{name}/{each}" for name, part in self.parts.items() for each in part.loss_names]

    @property
    def passes_in_step(self) -> int:
        return sum(part.passes_in_step for part in self.parts.values())

    def backward(self, step: int) -> Tensor:
        """A task that sits this stage out has losses of 0."""
        stage, losses = self.stages[int(self.share * len(self.stages))], []
        for name, part in self.parts.items():
            part.share, part.frozen_steps = self.share, self.frozen_steps
            idle = torch.zeros(len(part.objectives), device=self.network.body.device)
            losses.append(part.backward(step) if name in stage else idle)
        return torch.cat(losses)
