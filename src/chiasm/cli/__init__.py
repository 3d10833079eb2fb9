"""The command line: parse, call the Python API, print."""

import sys

from chiasm.cli.commands import app
from chiasm.errors import ChiasmError


def main() -> None:
    try:
        app(prog_name="chiasm")
    except (ChiasmError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
