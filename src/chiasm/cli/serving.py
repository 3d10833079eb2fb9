"""`chiasm serve`."""

from typing import Annotated, Any

from typer import Argument, Option

import chiasm
from chiasm.cli.options import with_settings
from chiasm.config import HardwareSettings


@with_settings(HardwareSettings)
def serve(
    sources: Annotated[
        list[str],
        Argument(help="Run folders, hub ids to use zero-shot, and indexes."),
    ],
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None, Option(help="What clients must send. CHIASM_TOKEN sets it unseen by other users.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="The most requests to answer at once (8; 64 on a GPU).")
    ] = None,
    **settings: Any,
) -> None:
    """Answer over HTTP and on a web page: predict, embed, draw and search."""
    chiasm.serve(*sources, host=host, port=port, token=token, batch_size=batch_size, **settings)
