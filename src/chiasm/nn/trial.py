"""A stack runs in int8 only after it has given full precision's answers on this machine."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional as F

from chiasm.console import log
from chiasm.errors import first_line
from chiasm.files import cache_folder, replacing
from chiasm.nn.blocks import Shortcut, Stack, StackShape
from chiasm.nn.hardware import Hardware
from chiasm.nn.quantisation import Statistics, observing

if TYPE_CHECKING:
    from chiasm.nn.int8 import Int8Blocks

# Raise it whenever quantisation, the graph or the check changes: it is in the key of what is remembered.
_VERSION = 1
LEAST_AGREEMENT = 0.99
LEAST_WIDTH = 384  # Narrower stacks spend their time between the products.

_T = TypeVar("_T")


def is_worth_int8(shape: StackShape, hardware: Hardware) -> bool:
    return hardware.int8 and shape.width >= LEAST_WIDTH and shape.layers > 1


def least_cosine(exact: Tensor, fast: Tensor) -> float:
    return float(F.cosine_similarity(exact, fast).min())


@contextmanager
def taking(stack: Stack, shortcut: Shortcut | None) -> Iterator[None]:
    stack.shortcut = shortcut
    try:
        yield
    finally:
        stack.shortcut = None


@dataclass(frozen=True)
class Trial(Generic[_T]):
    name: str  # for the user
    identity: str  # covers the weights
    stack: Stack  # in fp32
    depth: int  # as in `Int8Blocks`
    shelf: int  # likewise
    samples: Callable[[], Sequence[_T]]  # Every other one gives the statistics, and the rest are the test.
    answers: Callable[[Sequence[_T]], Tensor]  # [samples, ...], of the whole model
    agreement: Callable[[Tensor, Tensor], float] = least_cosine
    typical: bool = False  # The samples are of the data that the model will read.
    keeps_programs: bool = True  # They load quickly, but take a byte for each weight.

    def shortcut(self, hardware: Hardware) -> Shortcut | None:
        """None if int8 spoils the answers. The verdict is remembered in the cache."""
        from chiasm.nn.runtime import machine

        key = f"{_VERSION} {self.identity} {self.depth} {self.shelf} {machine()} {hardware.precision}"
        folder = cache_folder() / "int8" / hashlib.sha256(key.encode()).hexdigest()[:24]
        verdict = folder / "verdict.safetensors"
        with suppress(OSError, SafetensorError), safe_open(verdict, "pt") as file:
            precision = file.metadata()["precision"]
            statistics = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return self._blocks(statistics, precision, folder) if precision else None
        shutil.rmtree(folder, ignore_errors=True)  # Programs left by a trial that was cut short.
        passed = self._hold(hardware, folder)
        with suppress(OSError), replacing(verdict) as partial:
            statistics, precision = (passed.statistics, passed.precision) if passed else ({}, "")
            partial.write_bytes(save(statistics, {"precision": precision}))
        return passed

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _hold(self, hardware: Hardware, folder: Path) -> "Int8Blocks | None":
        log.info(f"Checking {self.name} in int8 against full precision, once.")
        samples = self.samples()
        with observing(self.stack.blocks[: self.depth], self.typical) as statistics:
            self.answers(samples[::2])
        exact = self.answers(samples[1::2])
        for precision in ("bf16", "f32") if hardware.dtype == torch.bfloat16 else ("f32",):
            blocks = self._blocks(statistics, precision, folder)
            try:
                with taking(self.stack, blocks):
                    agreement = self.agreement(exact, self.answers(samples[1::2]))
            except RuntimeError as error:  # OpenVINO's one type of error.
                cause = first_line(error)
            else:
                if agreement >= LEAST_AGREEMENT:
                    return blocks
                cause = f"its answers agree only to {agreement:.3f}"
            shutil.rmtree(folder, ignore_errors=True)
        log.info(f"Keeping {self.name} in {hardware.precision}: in int8, {cause}.")
        return None

    def _blocks(self, statistics: Statistics, precision: str, folder: Path) -> "Int8Blocks":
        from chiasm.nn.int8 import Int8Blocks

        kept_in = folder if self.keeps_programs else None
        return Int8Blocks(list(self.stack.blocks), self.depth, self.shelf, statistics, precision, kept_in)  # type: ignore[arg-type]
