"""One optimiser step. Its rows and every random draw follow from the seed and the step's number."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from chiasm.config import Settings
from chiasm.encoders.corpus import Corpus
from chiasm.models.network import Network
from chiasm.objectives.base import Lesson, Objective, loss_sums, prepare_lesson

_MAX_GRADIENT_NORM = 1.0
_ORDER, _ROW, _DROPOUT = range(3)  # Keep the random streams apart.


class Stepper:
    def __init__(
        self, network: Network, objectives: Sequence[Objective], corpus: Corpus, settings: Settings
    ) -> None:
        self.network, self.objectives, self.corpus, self.settings = network, objectives, corpus, settings
        self.batch_size = min(settings.batch_size, len(corpus))
        parameters = list(network.parameters())
        groups = [
            {"params": [each for each in parameters if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, fused=True)
        # Accelerate's device and precision hold for a whole process; ours are chosen for each run.
        self.accelerator = Accelerator(device_placement=False, mixed_precision="no")
        self._module, self._optimizer = self.accelerator.prepare(network, self.optimizer)

    def lessons(self, step: int) -> list[Lesson]:
        """The step's batch, in `accumulate` parts."""
        seed, size = self.settings.seed, len(self.corpus)
        draws = np.arange(step * self.batch_size, (step + 1) * self.batch_size)
        return [
            prepare_lesson(
                self.network.fusion,
                self.objectives,
                self.corpus,
                [int(_epoch_order(seed, draw // size, size)[draw % size]) for draw in part.tolist()],
                [np.random.default_rng([seed, _ROW, draw]) for draw in part.tolist()],
            )
            for part in np.array_split(draws, min(self.settings.accumulate, self.batch_size))
        ]

    def backward(self, step: int) -> Tensor:
        """Leave the step's gradient on the parameters. Returns each objective's mean loss."""
        torch.manual_seed(int(np.random.default_rng([self.settings.seed, _DROPOUT, step]).integers(2**62)))
        self.network.train()
        lessons = self.lessons(step)
        # Counted over the whole step, so that any split of it gives the same gradient.
        counts = [sum(len(lesson.targets[each.name]) for lesson in lessons) for each in self.objectives]
        shares = []
        for lesson in lessons:
            with self.network.hardware.autocast():
                sums = loss_sums(self.network, self.objectives, lesson, self._module(lesson.batch))
            share = torch.stack([total / max(count, 1) for total, count in zip(sums, counts, strict=True)])
            self.accelerator.backward(share.sum())
            shares.append(share.detach())
        return torch.stack(shares).sum(0)

    def __call__(self, step: int, learning_rate: float) -> Tensor:
        losses = self.backward(step)
        self.accelerator.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return losses


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(size)
