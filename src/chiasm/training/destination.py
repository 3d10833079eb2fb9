"""The folder that a new run goes to. Nothing in it is touched until the run is ready to train."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from chiasm.errors import RunError
from chiasm.runs.folder import RunFolder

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
    elif path.exists() and (
        not path.is_dir() or any(not each.name.startswith(".") for each in path.iterdir())
    ):
        raise RunError(f"{path} exists and is not a run. Choose a new or empty folder for --out.")


@contextmanager
def staging(folder: RunFolder) -> Iterator[RunFolder]:
    """Yield a scratch run whose files move into `folder` if the block ends well.

    Of an earlier run only Chiasm's own files are replaced; what a user keeps beside them stays.
    """
    was_there = folder.path.exists()
    folder.path.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.path.glob(f"{_SCRATCH}*"):  # by a start that was killed
        shutil.rmtree(abandoned)
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder.path) as scratch:
            staged = RunFolder(Path(scratch))
            yield staged
            # `config.json` goes first and comes last: a folder that has one is whole.
            for old in folder.own_files:
                shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
            for new in reversed(staged.own_files):
                if new.exists():
                    new.rename(folder.path / new.name)
    finally:
        if not was_there and not any(folder.path.iterdir()):
            folder.path.rmdir()
