"""The listening socket, the engine's thread and uvicorn, started and stopped together."""

import asyncio
import errno
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from xihe.base.errors import UserError
from xihe.inference.batch import CausalLM
from xihe.serving.app import create_app
from xihe.serving.catalog import DEFAULT, Catalog, ServedModel
from xihe.serving.engine import Engine
from xihe.serving.options import ServingOptions


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is in use. Stop what uses it, or choose another with --port") from None
        raise UserError(f"cannot listen on --host {host} --port {port}: {error.strerror or error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token must not wait for the next one
    return listener


class Server(uvicorn.Server):
    def __init__(self, options: ServingOptions, key: str | None, load: Callable[[ServedModel], CausalLM]) -> None:
        """Whatever is wrong with the default model or the address is raised here, before any request."""
        catalog, self.engine = Catalog(options), Engine(load, options)
        self.default = catalog.find(DEFAULT)
        # All of torch's work is on this one thread. A second would bring its own workers, and slow the first's down.
        self._thread = ThreadPoolExecutor(1, "engine")
        self._thread.submit(self.engine.batch_for, self.default).result()
        self.listener = listen(options.host, options.port)
        host = f"[{options.host}]" if ":" in options.host else options.host
        self.url = f"http://{host}:{self.listener.getsockname()[1]}"
        config = uvicorn.Config(
            create_app(catalog, self.engine, options, key),
            ws="none",
            lifespan="off",
            log_level="warning",
            limit_concurrency=options.max_batch + options.max_queue + 512,  # bounds the bodies still being read
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        running = self._thread.submit(self.engine.run)
        running.add_done_callback(lambda _: setattr(self, "should_exit", True))  # without it, requests would hang
        try:
            self.run([self.listener])
        finally:
            self.engine.close()
            self._thread.shutdown()
        running.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.call_soon = asyncio.get_running_loop().call_soon_threadsafe
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.close()  # uvicorn waits for the open responses, so end them first
        await super().shutdown(sockets)
