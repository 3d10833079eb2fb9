"""Large jobs of scoring take a fusion model's stack through int8."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from blake3 import blake3
from torch import Tensor

from chiasm.encoders.corpus import Corpus, Pair, spread
from chiasm.models.base import FusionModel
from chiasm.models.bert_based import BertBased
from chiasm.nn.blocks import Shortcut, Stack
from chiasm.nn.hardware import Hardware
from chiasm.nn.trial import Trial, is_worth_int8, least_cosine, taking

PAIRS_WORTH_INT8 = 512  # Fewer would not repay the compiling.
_PAIRS_TO_TRY = 64
# Sequences fill a longer shelf better, but attention spans all of it.
_SHELF = 160

# Beside the weights' digest. They are kept apart from the modules, which users may copy or pickle.
_compiled: WeakKeyDictionary[Stack, tuple[str, Shortcut | None]] = WeakKeyDictionary()


@contextmanager
def in_int8(model: FusionModel, hardware: Hardware, corpus: Corpus, first: Sequence[Pair]) -> Iterator[bool]:
    """For a job that begins with the `first` pairs, if it pays and passes. Yields whether it does."""
    stack = _only_stack(model) if len(first) >= PAIRS_WORTH_INT8 else None
    if stack is None or not is_worth_int8(model.architecture.stack, hardware):
        yield False
        return
    identity = _digest(stack)
    if stack not in _compiled or _compiled[stack][0] != identity:
        trial = Trial(
            "the fusion layers",
            identity,
            stack,
            len(stack.blocks) - 1,  # The last computes only the rows that are read.
            _SHELF,
            samples=lambda: spread(first, _PAIRS_TO_TRY),
            answers=lambda pairs: model(model.batch_of(corpus, pairs)).summary,
            agreement=_correlation,
            typical=True,
            keeps_programs=False,
        )
        _compiled[stack] = identity, trial.shortcut(hardware)
    with taking(stack, shortcut := _compiled[stack][1]):
        yield shortcut is not None


def _only_stack(model: FusionModel) -> Stack | None:
    """That of a model with a single stream. Layers that read another stream have no int8 form."""
    stacks = [each for each in model.modules() if type(each) is Stack]
    return stacks[0] if isinstance(model, BertBased) and len(stacks) == 1 else None


def _digest(stack: Stack) -> str:
    digest = blake3(max_threads=blake3.AUTO)
    for weight in stack.parameters():
        digest.update(weight.detach().contiguous().numpy().view("uint8").data)
    return digest.hexdigest()


def _correlation(exact: Tensor, fast: Tensor) -> float:
    """Summaries are much alike, and heads read only where they differ."""
    mean = exact.mean(0)
    return least_cosine((exact - mean).view(1, -1), (fast - mean).view(1, -1))
