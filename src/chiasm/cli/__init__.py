"""The command line: parse, call the Python API, print."""

import io
import sys

from chiasm.cli.commands import app
from chiasm.errors import ChiasmError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Chinese label must not crash a Western console.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="chiasm")
    except (ChiasmError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
