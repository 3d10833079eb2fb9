"""Pickles and .npy files, read without running what they say.

A pickle reaches only the stand-ins below. NumPy's own rebuilders trust their arguments, and would
let a file pass raw bytes off as pointers to objects.
"""

import io
import math
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy


class _Dtype:
    def __init__(self, code: str) -> None:
        if not re.fullmatch(r"[biufOSU][0-9]+", code):
            raise pickle.UnpicklingError(f"it holds an array of the unsupported type {code!r}")
        self.dtype = np.dtype(object if code.startswith("O") else code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, kind, fortran, content = state
        if kind.dtype.hasobject and len(content) != math.prod(shape):
            raise pickle.UnpicklingError("it holds an array that does not fill its shape")
        super().__setstate__((version, shape, kind.dtype, fortran, content))


def _bytes(content: str | bytes = b"", _encoding: str = "latin1") -> bytes:
    """Protocol 2 and Python 2 both hand over bytes as Latin-1 text."""
    return content.encode("latin1") if isinstance(content, str) else content


def _scalar(kind: _Dtype, content: str | bytes) -> Any:
    return np.frombuffer(_bytes(content), kind.dtype)[0] if content else ""


def _from_buffer(content: bytes, kind: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(content, kind.dtype).reshape(shape, order=order).view(_Array)


_STAND_INS: dict[str, Any] = {
    "numpy.ndarray": None,  # Only ever an argument of `_reconstruct`.
    "numpy.dtype": lambda code, *_: _Dtype(code),
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _bytes,
    "__builtin__.bytes": _bytes,  # How protocol 2 writes the content of an empty array.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if wanted not in _STAND_INS:
            raise pickle.UnpicklingError(
                f"its pickle asks for {module}.{name}, which is refused: only NumPy's arrays are allowed"
            )
        return _STAND_INS[wanted]


def unpickle(content: bytes, encoding: str = "latin1") -> Any:
    """`encoding` says what Python 2's strings become."""
    return _Unpickler(io.BytesIO(content), encoding=encoding).load()


def load_npy(path: Path) -> Any:
    """A plain array, or the one object that was saved in place of an array."""
    with path.open("rb") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
        _, _, dtype = read_header(file)
        if dtype.hasobject:
            return unpickle(file.read()).item()
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
