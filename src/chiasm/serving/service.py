"""The running service. HTTP has a thread of its own, and the models keep the caller's."""

import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from chiasm.serving.app import new_app
from chiasm.serving.batching import Batcher
from chiasm.serving.catalogue import Catalogue

# As large as extraction's. A batch that took every client's request would leave none ready to follow it.
_CPU_BATCH, _GPU_BATCH = 8, 64
_SECONDS_TO_FINISH = 10


class Service:
    def __init__(
        self,
        catalogue: Catalogue,
        listener: socket.socket,
        host: str,
        token: str | None,
        batch_size: int | None,
    ) -> None:
        runs = [*catalogue.runs.values(), *(index.run for index in catalogue.indexes.values())]
        on_cpu = all(run.hardware.device.type == "cpu" for run in runs)
        self.catalogue = catalogue
        self.batcher = Batcher(batch_size or (_CPU_BATCH if on_cpu else _GPU_BATCH))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            new_app(catalogue, self.batcher, host, token),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        self._server, self._listener = uvicorn.Server(config), listener

    def run(self) -> None:
        """Until `stop`, Ctrl-C or SIGTERM. Requests that have begun are answered first."""
        with self._server.capture_signals(), ThreadPoolExecutor(1) as pool:
            http = pool.submit(self._server.run, [self._listener])
            http.add_done_callback(lambda _: self.batcher.close())
            try:
                self.batcher.run()
            finally:
                self.stop()
            http.result()

    def stop(self) -> None:
        self._server.should_exit = True
