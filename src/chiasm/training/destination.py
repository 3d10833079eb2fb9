"""The folder that a new run goes to. Nothing in it is touched until the run is ready to train."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from chiasm.errors import RunError
from chiasm.runs.folder import RunFolder

_LOCK = ".chiasm-lock"
_SCRATCH = ".chiasm-starting-"


def check_destination(folder: RunFolder, overwrite: bool, inputs: Sequence[object]) -> None:
    path = folder.path
    if folder.is_run():
        if not overwrite:
            raise RunError(f"{path} holds a run already. Use --resume, --overwrite or another --out.")
        if any(
            isinstance(given, str | os.PathLike) and Path(given).resolve() == path.resolve()
            for given in inputs
        ):
            raise RunError(f"{path} is also an input, so it cannot be overwritten. Choose another --out.")
    elif any(not each.name.startswith(".") for each in path.iterdir()):
        raise RunError(f"{path} exists and is not a run. Choose a new or empty folder for --out.")


@contextmanager
def claim(folder: RunFolder) -> Iterator[None]:
    """Keep other trainings out of `folder`. If this made it and it stays empty, it is removed again."""
    path, was_there = folder.path, folder.path.exists()
    if path.is_file():
        raise RunError(f"{path} is a file. Choose a new or empty folder for --out.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path / _LOCK).acquire(blocking=False)
    except Timeout:
        raise RunError(f"Another training is using {path}. Wait for it, or choose another --out.") from None
    try:
        with held:
            yield
    finally:
        (path / _LOCK).unlink(missing_ok=True)
        if not was_there and not any(path.iterdir()):
            path.rmdir()


@contextmanager
def staging(folder: RunFolder) -> Iterator[RunFolder]:
    """Yield a scratch run whose files move into the claimed `folder` if the block ends well.

    Of an earlier run only Chiasm's own files are replaced; what a user keeps beside them stays.
    """
    for abandoned in folder.path.glob(f"{_SCRATCH}*"):  # by a start that was killed
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder.path) as scratch:
        staged = RunFolder(Path(scratch))
        yield staged
        # `config.json` goes first and comes last: a folder that has one is whole.
        for old in folder.own_files:
            shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
        for new in reversed(staged.own_files):
            if new.exists():
                new.rename(folder.path / new.name)
