"""Pretrained files, from a folder or the Hugging Face hub. No repository's code is ever run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from chiasm.console import log
from chiasm.errors import ChiasmError, RunError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)
_SMALL_FILES = ["*.json", "vocab.txt", "merges.txt", "*.model"]
# In order of preference. torch reads the second kind with `weights_only`.
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]


def fetch(source: str, role: str) -> list[Path]:
    """The files that define a model, all in one folder: its settings and one set of weights."""
    for weights in _WEIGHT_FILES:
        folder = Path(source).expanduser()
        if not folder.is_dir():
            with loading(source, role, "It must be a folder, or a hub id within reach."):
                folder = _download(source, [*_SMALL_FILES, weights])
        if files := model_files(folder):
            return files
    raise RunError(f"The {role} {source} has no weights: no model.safetensors and no pytorch_model.bin.")


def may_name_model(source: str) -> bool:
    """Whether it is a checkpoint's folder, or looks like a hub id and not like a mistyped path."""
    path = Path(source).expanduser()
    if path.exists():
        return (path / "config.json").is_file()
    return bool(_HUB_ID.fullmatch(source)) and not path.parent.exists()


def model_files(folder: Path) -> list[Path]:
    """Empty if there are no weights. Hidden files, which file managers leave about, do not count."""
    for weights in _WEIGHT_FILES:
        if any(folder.glob(weights)):
            found = {path for pattern in (*_SMALL_FILES, weights) for path in folder.glob(pattern)}
            return sorted(path for path in found if not path.name.startswith("."))
    return []


def read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in model_files(folder):
        if path.suffix == ".safetensors":
            tensors |= load_file(path)
        elif path.suffix == ".bin":
            tensors |= torch.load(path, map_location="cpu", weights_only=True)
    return tensors


def _download(source: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache, utils

    if not try_to_load_from_cache(source, "config.json"):
        log.info(f"Downloading {source} from the Hugging Face hub, once.")
    had_bars = not utils.are_progress_bars_disabled()
    if had_bars:  # They show even when all is cached, and stay open over our own.
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns="*/*"))
    finally:
        if had_bars:
            utils.enable_progress_bars()


@contextmanager
def loading(source: str, role: str, advice: str = "") -> Iterator[None]:
    """Libraries refuse a wrong or damaged model with errors of any type; users get one message."""
    try:
        yield
    except ChiasmError:
        raise
    except Exception as error:
        raise RunError(f"Cannot load the {role} {source}: {first_line(error)} {advice}".strip()) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide its load reports; callers check for missing weights themselves."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
