"""A fusion model with the heads that were trained on it: all that a run's weights hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

from chiasm.console import progress
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel
from chiasm.models.batch import Batch, Encoded
from chiasm.nn.hardware import Hardware

# A CPU is fastest while a batch's activations stay in its cache.
_CPU_PAIRS, _GPU_PAIRS = 64, 256


class Network(nn.Module):
    def __init__(self, fusion: FusionModel, heads: Mapping[str, nn.Module], hardware: Hardware) -> None:
        super().__init__()
        self.fusion, self.heads, self.hardware = fusion, nn.ModuleDict(heads), hardware

    def forward(self, batch: Batch) -> Encoded:
        return self.fusion(batch)

    @property
    def pairs_at_once(self) -> int:
        return _CPU_PAIRS if self.hardware.device.type == "cpu" else _GPU_PAIRS

    @contextmanager
    def inferring(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad(), self.hardware.autocast():
                yield
        finally:
            self.train(was_training)

    def read(
        self, head: Callable[[Encoded], Tensor], corpus: Corpus, pairs: Iterable[Pair], count: int
    ) -> Tensor:
        """What `head` makes of each of `count` pairs: [count, ...], on the CPU."""
        outputs, remaining = [], iter(pairs)
        with self.inferring(), progress("Scoring", count) as bar:
            while some := list(islice(remaining, self.pairs_at_once)):
                outputs.append(head(self(self.fusion.collate(corpus.samples(some)))))
                bar.advance(len(some))
        return torch.cat(outputs).cpu()
