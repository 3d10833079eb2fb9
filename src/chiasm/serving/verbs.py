"""`serve`: check the address, take the port, open the models, and answer until stopped."""

import logging
import os
import re
import socket
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from chiasm.config import HardwareSettings, PathLike, read_settings
from chiasm.console import log
from chiasm.errors import SettingsError

if TYPE_CHECKING:
    from chiasm.runs.run import Run
    from chiasm.searching.index import Index
    from chiasm.serving.service import Service

TOKEN_VARIABLE = "CHIASM_TOKEN"


def serve(*sources: "Run | Index | PathLike", **options: Any) -> None:
    """Serve runs, zero-shot hub ids and indexes over HTTP until Ctrl-C.

    Takes `host`, `port`, `token`, `batch_size`, `device` and `precision`.
    """
    service, level = open_service(*sources, **options), log.level
    names = ", ".join([*service.catalogue.runs, *service.catalogue.indexes])
    try:
        log.info(f"Serving {names} at {service.url} (Ctrl-C stops it).")
        log.setLevel(max(level, logging.ERROR))  # Each batch would bring its own progress bars and warnings.
        service.run()
    except KeyboardInterrupt:
        pass
    finally:
        log.setLevel(level)


def open_service(
    *sources: "Run | Index | PathLike",
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> "Service":
    """All that can be refused is refused before the models load."""
    hardware = read_settings(HardwareSettings, settings).model_dump(exclude_unset=True)
    if not sources:
        raise SettingsError("Name a run or an index to serve.")
    if batch_size is not None and batch_size < 1:
        raise SettingsError("--batch-size must be at least 1.")
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise SettingsError("Serving needs the `serve` extra: in a clone, run pip install '.[serve]'.")
    token = (os.environ.get(TOKEN_VARIABLE) or None) if token is None else token
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise SettingsError("A token is made of ASCII letters, digits and signs, with no spaces.")
    listener = _listen(host, port, token)
    try:
        from chiasm.serving.catalogue import Catalogue
        from chiasm.serving.service import Service

        (catalogue := Catalogue(sources, hardware)).warm_up()
        return Service(catalogue, listener, host, token, batch_size)
    except BaseException:
        listener.close()
        raise


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    from chiasm.serving.guard import is_loopback

    if not 0 <= port < 1 << 16:
        raise SettingsError("--port must be from 1 to 65535, or 0 for any free one.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if token is None and not is_loopback(str(address[0])):
            raise SettingsError(
                f"Other machines can reach {host}, so it needs a token: see {TOKEN_VARIABLE} or --token."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {cause}. See --host and --port."
        ) from None
    # Connections inherit it. Without it, each answer's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
