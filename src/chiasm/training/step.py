"""One optimiser step. Its rows and every random draw follow from the seed and the step's number."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.gradient_cache import backward_in_parts
from chiasm.objectives.base import (
    FusionObjective,
    Lesson,
    Objective,
    SpanningObjective,
    VectorObjective,
    prepare_lesson,
    space_logits,
)
from chiasm.training.order import RowOrder

_MAX_GRADIENT_NORM = 1.0
# Softer than a contrast, or a row would meet the same rival, often a true match, again and again.
_RIVALRY_SHARPNESS = 0.5
_ORDER, _ROW, _DROPOUT, _VECTOR_ROW, _OWN_PASS = range(5)  # Keep the random streams apart.


class Stepper:
    def __init__(
        self,
        network: Network,
        objectives: Sequence[Objective],
        corpus: Corpus,
        settings: Settings,
        by_photo: bool = False,
    ) -> None:
        self.network, self.corpus, self.settings = network, corpus, settings
        self.on_vectors = [each for each in objectives if isinstance(each, VectorObjective)]
        self.on_fusion = [each for each in objectives if isinstance(each, FusionObjective)]
        together = [each for each in self.on_fusion if not each.has_own_pass]
        self.passes = [together] * bool(together) + [[each] for each in self.on_fusion if each.has_own_pass]
        self.objectives = [*self.on_vectors, *(each for of_pass in self.passes for each in of_pass)]
        self.order = RowOrder(
            [row.corpus for row in corpus.rows],
            settings.mix,
            [settings.seed, _ORDER],
            corpus.photo_numbers if by_photo and any(corpus.digests) else None,
        )
        self.share = 0.0  # of the training that is done
        self.weight = 1.0  # of its losses, beside other tasks'
        self.frozen_steps = 0  # before a trainable CNN starts to train
        self.batch_size = min(settings.batch_size or len(corpus), len(corpus))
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

    @property
    def loss_names(self) -> list[str]:
        return [objective.name for objective in self.objectives]

    @property
    def passes_in_step(self) -> int:
        """Of one sample through the fusion layers, forwards."""
        return self.batch_size * math.prod(each.pairs_per_row for each in self.on_fusion)

    def lessons(
        self, step: int, objectives: Sequence[FusionObjective] | None = None, corpus: Corpus | None = None
    ) -> list[Lesson]:
        """The step's batch for one of its passes through the fusion layers, in `accumulate` parts."""
        objectives = objectives or self.passes[0]
        rows, rngs = (
            self._rows(step),
            self._generators(step, _OWN_PASS if objectives[0].has_own_pass else _ROW),
        )
        return [
            prepare_lesson(self.network.fusion, objectives, corpus or self.corpus, rows[part], rngs[part])
            for part in self._slices(len(rows))
        ]

    def backward(self, step: int) -> Tensor:
        """Leave the step's gradient on the parameters. Returns each objective's mean loss."""
        torch.manual_seed(int(np.random.default_rng([self.settings.seed, _DROPOUT, step]).integers(2**62)))
        network, corpus = self.network.train(), self.corpus
        network.body.before_step(cnn_trains=step >= self.frozen_steps)
        for each in self.objectives:
            each.before_step(network, self.share)
        losses, ranking = [], None
        paired = [row for row in self._rows(step) if corpus.is_pair(row)]
        for objective in self.on_vectors:
            if not (rows := paired if objective.needs_pairs else self._rows(step)):
                losses.append(torch.zeros(1, device=network.body.device))
                continue
            loss, vectors = self._backward_vectors(step, objective, rows)
            losses.append(loss[None])
            if objective.needs_pairs and objective.needs == "towers":
                ranking = vectors
        if ranking is None and paired and any(each.needs_rivals for each in self.on_fusion):
            with network.inferring():
                ranking = network.body.space.vectors(corpus, [Pair(row, row) for row in paired])
        if ranking is not None and self.on_fusion:
            logits = space_logits(network, ranking).detach().cpu().numpy()
            corpus = corpus.with_rivals(paired, _RIVALRY_SHARPNESS * logits)
        losses += [self._backward_fusion(each, self.lessons(step, each, corpus)) for each in self.passes]
        return torch.cat(losses)

    def __call__(self, step: int, learning_rate: float) -> Tensor:
        """At a rate of 0 it leaves the model as it was."""
        losses = self.backward(step)
        self.accelerator.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        rate = min([learning_rate, *(each.most_rate for each in self.objectives)])
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["rate_share"]
        self._optimizer.step()
        self._optimizer.zero_grad()
        if learning_rate:
            self.network.body.after_step()
        return losses

    def _backward_vectors(
        self, step: int, objective: VectorObjective, rows: list[int]
    ) -> tuple[Tensor, Vectors]:
        network, corpus = self.network, self.corpus
        own = [Pair(row, row) for row in rows]
        pairs, targets = objective.pair(own, corpus, self._generators(step, _VECTOR_ROW)[: len(own)])
        assert targets is not None

        def embed(part: slice) -> Tensor:
            with network.hardware.autocast():
                vectors = objective.vectors(network, corpus, pairs[part])
            return torch.cat([vectors.texts, vectors.photos], 1)

        def joined(outputs: list[Tensor]) -> Vectors:
            texts, photos = torch.cat(outputs).chunk(2, 1)
            return Vectors(texts, photos, corpus.words_of(pairs))

        loss, outputs = backward_in_parts(
            [partial(embed, part) for part in self._slices(len(pairs))],
            lambda outputs: (
                self.weight * objective.loss(network, joined(outputs), targets.beside(outputs[0]))
            ),
            self.accelerator.backward,
        )
        return loss / self.weight, joined(outputs)

    def _backward_fusion(self, objectives: Sequence[FusionObjective], lessons: list[Lesson]) -> Tensor:
        # Counted over the whole step, so that any split of it gives the same gradient.
        targets = {
            each: np.concatenate([lesson.targets[each.name].values for lesson in lessons])
            for each in objectives
        }
        spanning = objectives[-1] if isinstance(objectives[-1], SpanningObjective) else None
        summed = [each for each in objectives if each is not spanning]

        def run(lesson: Lesson) -> Tensor:
            """Its share of each summed loss, and then what the spanning one reads."""
            with self.network.hardware.autocast():
                encoded = self._module(lesson.batch)
                shares = [
                    each.loss(self.network, encoded, lesson.targets[each.name])[None]
                    / max(len(targets[each]), 1)
                    for each in summed
                ]
            return torch.cat([*shares, spanning.outputs(encoded).flatten()] if spanning else shares)

        def losses_of(outputs: list[Tensor]) -> Tensor:
            losses = torch.stack([each[: len(summed)] for each in outputs]).sum(0)
            if spanning is None:
                return losses
            joined = torch.cat([each[len(summed) :] for each in outputs]).view(len(targets[spanning]), -1)
            return torch.cat([losses, spanning.mean_loss(joined, targets[spanning])[None]])

        parts, losses = [partial(run, lesson) for lesson in lessons], []

        def total(outputs: list[Tensor]) -> Tensor:
            losses.append(losses_of(outputs))
            return self.weight * losses[-1].sum()

        for together in [parts] if spanning else [[part] for part in parts]:
            backward_in_parts(together, total, self.accelerator.backward)
        return torch.stack(losses).detach().sum(0)

    def _draws(self, step: int) -> range:
        return range(step * self.batch_size, (step + 1) * self.batch_size)

    def _rows(self, step: int) -> list[int]:
        return [self.order[draw] for draw in self._draws(step)]

    def _generators(self, step: int, stream: int) -> list[np.random.Generator]:
        return [np.random.default_rng([self.settings.seed, stream, draw]) for draw in self._draws(step)]

    def _slices(self, size: int) -> list[slice]:
        parts = min(self.settings.accumulate or 1, size)
        return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def _with_rate_shares(module: nn.Module, share: float) -> Iterator[tuple[Tensor, float]]:
    """A module's `rate_share` is its part of the learning rate, and holds for the modules inside it."""
    share = getattr(module, "rate_share", share)
    yield from ((parameter, share) for parameter in module.parameters(recurse=False))
    for child in module.children():
        yield from _with_rate_shares(child, share)
