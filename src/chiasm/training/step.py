"""One optimiser step. Its rows and every random draw follow from the seed and the step's number."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.gradient_cache import backward_in_parts
from chiasm.nn.packing import to_device
from chiasm.objectives.base import (
    FusionObjective,
    Lesson,
    Objective,
    VectorObjective,
    loss_sums,
    prepare_lesson,
)

_MAX_GRADIENT_NORM = 1.0
_ORDER, _ROW, _DROPOUT, _VECTOR_ROW = range(4)  # Keep the random streams apart.


class Stepper:
    def __init__(
        self, network: Network, objectives: Sequence[Objective], corpus: Corpus, settings: Settings
    ) -> None:
        self.network, self.corpus, self.settings = network, corpus, settings
        self.on_vectors = [each for each in objectives if isinstance(each, VectorObjective)]
        self.on_fusion = [each for each in objectives if isinstance(each, FusionObjective)]
        self.objectives = [*self.on_vectors, *self.on_fusion]
        self.batch_size = min(settings.batch_size or len(corpus), len(corpus))
        self.parts = min(settings.accumulate or 1, self.batch_size)
        groups: dict[tuple[float, bool], list[Tensor]] = {}
        for parameter, share in _with_rate_shares(network, 1.0):
            groups.setdefault((share, parameter.ndim > 1), []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [
                {"params": parameters, "rate_share": share, "weight_decay": settings.weight_decay * decays}
                for (share, decays), parameters in groups.items()
            ],
            betas=(0.9, 0.98),
            eps=1e-6,
            fused=True,
        )
        # Accelerate's device and precision hold for a whole process; ours are chosen for each run.
        self.accelerator = Accelerator(device_placement=False, mixed_precision="no")
        self._module, self._optimizer = self.accelerator.prepare(network, self.optimizer)

    def lessons(self, step: int, corpus: Corpus | None = None) -> list[Lesson]:
        """The step's batch for the fusion layers, in `accumulate` parts."""
        rows, rngs = self._rows(step), self._generators(step, _ROW)
        return [
            prepare_lesson(self.network.fusion, self.on_fusion, corpus or self.corpus, rows[part], rngs[part])
            for part in self._slices()
        ]

    def backward(self, step: int) -> Tensor:
        """Leave the step's gradient on the parameters. Returns each objective's mean loss."""
        torch.manual_seed(int(np.random.default_rng([self.settings.seed, _DROPOUT, step]).integers(2**62)))
        self.network.train()
        losses, corpus = [], self.corpus
        for objective in self.on_vectors:
            loss, vectors = self._backward_vectors(step, objective)
            losses.append(loss[None])
            if self.on_fusion and (rivalry := objective.rivalry(self.network, vectors)) is not None:
                corpus = corpus.with_rivals(self._rows(step), rivalry)
        if self.on_fusion:
            losses.append(self._backward_fusion(self.lessons(step, corpus)))
        return torch.cat(losses)

    def __call__(self, step: int, learning_rate: float) -> Tensor:
        losses = self.backward(step)
        self.accelerator.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_share"]
        self._optimizer.step()
        self._optimizer.zero_grad()
        return losses

    def _backward_vectors(self, step: int, objective: VectorObjective) -> tuple[Tensor, Vectors]:
        network, corpus = self.network, self.corpus
        own = [Pair(row, row) for row in self._rows(step)]
        pairs, targets = objective.pair(own, corpus, self._generators(step, _VECTOR_ROW))
        assert targets is not None

        def embed(part: slice) -> Tensor:
            with network.hardware.autocast():
                vectors = network.body.space.vectors(corpus, pairs[part])
            return torch.cat([vectors.texts, vectors.photos], 1)

        def joined(outputs: list[Tensor]) -> Vectors:
            texts, photos = torch.cat(outputs).chunk(2, 1)
            return Vectors(texts, photos, corpus.words_of(pairs))

        loss, outputs = backward_in_parts(
            [partial(embed, part) for part in self._slices()],
            lambda outputs: objective.loss(network, joined(outputs), to_device(targets, network.body.device)),
            self.accelerator.backward,
        )
        return loss, joined(outputs)

    def _backward_fusion(self, lessons: list[Lesson]) -> Tensor:
        # Counted over the whole step, so that any split of it gives the same gradient.
        counts = [sum(len(lesson.targets[each.name]) for lesson in lessons) for each in self.on_fusion]
        shares = []
        for lesson in lessons:
            with self.network.hardware.autocast():
                sums = loss_sums(self.network, self.on_fusion, lesson, self._module(lesson.batch))
            share = torch.stack([total / max(count, 1) for total, count in zip(sums, counts, strict=True)])
            self.accelerator.backward(share.sum())
            shares.append(share.detach())
        return torch.stack(shares).sum(0)

    def _draws(self, step: int) -> range:
        return range(step * self.batch_size, (step + 1) * self.batch_size)

    def _rows(self, step: int) -> list[int]:
        seed, size = self.settings.seed, len(self.corpus)
        return [int(_epoch_order(seed, draw // size, size)[draw % size]) for draw in self._draws(step)]

    def _generators(self, step: int, stream: int) -> list[np.random.Generator]:
        return [np.random.default_rng([self.settings.seed, stream, draw]) for draw in self._draws(step)]

    def _slices(self) -> list[slice]:
        size, parts = self.batch_size, self.parts
        return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def _with_rate_shares(module: nn.Module, share: float) -> Iterator[tuple[Tensor, float]]:
    """A module's `rate_share` is its part of the learning rate, and holds for the modules inside it."""
    share = getattr(module, "rate_share", share)
    yield from ((parameter, share) for parameter in module.parameters(recurse=False))
    for child in module.children():
        yield from _with_rate_shares(child, share)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(size)
