"""What a pass over a prefix leaves behind, for tokens that come later to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from chiasm.nn.layout import Layout
from chiasm.nn.packing import Tokens

Memory = dict[nn.Module, Tokens]  # For an attention layer, the keys and values that it read.

# Ambient, so that a model's ordinary forward pass is its prefix pass, with no argument to hand down.
_OPEN: ContextVar[Memory | None] = ContextVar("memory", default=None)


@contextmanager
def remembering() -> Iterator[Memory]:
    memory: Memory = {}
    opened = _OPEN.set(memory)
    try:
        yield memory
    finally:
        _OPEN.reset(opened)


def remember(layer: nn.Module, values: Tensor, of: Layout | Tokens) -> None:
    """`values` are laid out like `of`.

    A layer that several modalities share keeps what it saw first, which is the text.
    """
    if (memory := _OPEN.get()) is not None:
        memory.setdefault(layer, Tokens(values, of.lengths))
