"""The errors that users see. The command line prints their message alone and exits with 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class ChiasmError(Exception):
    """A mistake that the user can mend. The message names the cause."""


class SettingsError(ChiasmError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(ChiasmError):
    """A file, row or photo cannot be used."""


class RunError(ChiasmError):
    """A run folder or pretrained model is missing, damaged or unfit for what was asked."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely spelling, or else the choices."""
    choices = list(known)
    if close := get_close_matches(name, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {listing(choices)}."


def listing(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
