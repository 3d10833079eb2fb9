"""A foreign file's tensors. Each is taken once, so that whatever is left over or lacking shows."""

import pickle
import re
import warnings
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from chiasm.encoders.hub import loading
from chiasm.errors import RunError, listing

Weights = dict[str, Tensor]

# The first of these that finds anything in a folder decides.
_FILE_PATTERNS = (
    ("model.safetensors",),
    ("pytorch_model.bin",),
    ("*.bin", "*.th", "*.pth", "*.pt", "*.model"),
)
_ARGUMENTS = "training_args.bin"
_OLD_SPELLINGS = {
    r"(^|(?<=\.))_?module\.": "",  # of wrappers for several GPUs, and of VL-BERT's for several choices
    r"(?<=LayerNorm)\.gamma$": ".weight",
    r"(?<=LayerNorm)\.beta$": ".bias",
}


class Checkpoint:
    def __init__(self, path: Path, family: str) -> None:
        self.path, self.family = _find(path), family
        content = _read(self.path)
        self.meta = content.get("meta")
        nested = (content[key] for key in ("state_dict", "model") if isinstance(content.get(key), Mapping))
        self._left: Weights = {}
        for name, tensor in next(nested, content).items():
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise self.fault(f"its entry {name!r} is not a tensor")
            for old, new in _OLD_SPELLINGS.items():
                name = re.sub(old, new, name)
            self._left[name] = tensor

    def fault(self, cause: str) -> RunError:
        return RunError(f"Cannot convert {self.path} as {self.family}: {cause}.")

    def has(self, name: str) -> bool:
        """Whether this tensor, or any of this module's, is still to be taken."""
        return any(each == name or each.startswith(f"{name}.") for each in self._left)

    def count(self, modules: str) -> int:
        """The length of a numbered list of modules."""
        numbers = (re.match(rf"{re.escape(modules)}\.(\d+)\.", name) for name in self._left)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)

    def size(self, module: str) -> tuple[int, int]:
        """The rows and columns of its weight."""
        shape = self._get(f"{module}.weight").shape
        if len(shape) < 2:
            raise self.fault(f"{module}.weight is not a matrix")
        return shape[0], shape[1]

    def take(self, name: str) -> Tensor:
        tensor = self._get(name).detach().float()
        if not tensor.isfinite().all():
            raise self.fault(f"{name} holds NaN or infinity")
        del self._left[name]
        return tensor

    def layers(self, modules: Mapping[str, str], prefix: str = "") -> Weights:
        """The weight and bias of each of their linear layers or norms, by our name for it."""
        return {
            f"{ours}.{kind}": self.take(f"{prefix}{theirs}.{kind}")
            for ours, theirs in modules.items()
            for kind in ("weight", "bias")
        }

    def drop(self, pattern: str) -> bool:
        """Set aside what is stored but has no part in the output. Returns whether there was any."""
        names = [name for name in self._left if re.fullmatch(pattern, name)]
        for name in names:
            del self._left[name]
        return bool(names)

    def drop_copy(self, name: str, original: Tensor) -> None:
        """Some writers store a tied tensor a second time."""
        if self.has(name) and not self.take(name).equal(original):
            raise self.fault(f"{name} differs from the tensor that it is tied to")

    def require_all_taken(self) -> None:
        if self._left:
            raise self.fault(f"the model has no place for {listing(self._left, 5)}")

    def _get(self, name: str) -> Tensor:
        if name not in self._left:
            raise self.fault(f"it lacks {name}")
        return self._left[name]


def read_training_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those that Oscar pickles beside its weights. A namespace only holds values, and runs nothing."""
    if not (path := checkpoint.path.with_name(_ARGUMENTS)).is_file():
        return {}
    with loading(str(path), "training arguments"), torch.serialization.safe_globals([Namespace]):
        return vars(torch.load(path, map_location="cpu", weights_only=True))


def within(module: str, weights: Weights) -> Weights:
    return {f"{module}.{name}": tensor for name, tensor in weights.items()}


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise RunError(f"Cannot open the checkpoint {path}: there is no such file or folder.")
    for patterns in _FILE_PATTERNS:
        names = sorted(each.name for pattern in patterns for each in path.glob(pattern))
        names = [name for name in names if name != _ARGUMENTS and not name.startswith(".")]
        if len(names) > 1:
            raise RunError(f"{path} holds several checkpoints: {listing(names, 5)}. Name one of the files.")
        if names:
            return path / names[0]
    raise RunError(f"{path} holds no checkpoint by a usual name. Name its file.")


def _read(path: Path) -> Mapping[Any, Any]:
    advice = "(It may be cut short, or not a file of PyTorch weights.)"
    with loading(str(path), "checkpoint", advice), warnings.catch_warnings():
        if path.suffix == ".safetensors":
            return load_file(path)
        warnings.simplefilter("ignore")  # About old pickle protocols, which the user cannot change.
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's own message advises loading it unsafely.
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise RunError(
                f"Cannot load the checkpoint {path}: it is not a file of plain tensors. "
                + (f"Its pickle calls for {found[1]}, and Chiasm runs no code from a file." if found else "")
            ) from None
    if not isinstance(content, Mapping):
        raise RunError(f"Cannot load the checkpoint {path}: it holds no state dict.")
    return content
