"""The server of `zoo serve`: its port, its start and its shutdown."""

import math
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from zoo.files import release_home
from zoo.plugins.errors import InputError, require_extra
from zoo.progress import logger
from zoo.serving.settings import KEY_VARIABLE, Limits
from zoo.signals import handling
from zoo.urls import is_loopback, read_key

if TYPE_CHECKING:
    import uvicorn

    from zoo.serving.service import Service

DRAIN_SECONDS = 5.0
"""How long requests may go on once the server is told to stop. `docker stop` kills it after 10 s."""
CLOSE_SECONDS = 1.0
"""How long it then waits for the last replies to be read, and again for its threads to end."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, or they would reuse one as it closes."""


class Server:
    """An HTTP server of models. Making one takes the port and loads them; connections are refused until `run`."""

    def __init__(
        self,
        models: Sequence[str | Path],
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        limits: Limits | None = None,
        no_key: bool = False,
        device: str | None = None,
        precision: str = "auto",
        runtime: str = "auto",
    ) -> None:
        key = key_for(host, no_key)
        for name in ("starlette", "uvicorn", "prometheus_client", "zoo.serving.bodies"):
            require_extra(name, "serving", "serve")
        self._socket = _bind(host, port)
        try:
            from zoo.serving.pool import ModelPool
            from zoo.serving.service import Service

            self.service = Service(ModelPool(models, device, precision, runtime), limits or Limits(), key)
        except BaseException:
            self._socket.close()
            raise
        release_home()  # only while it loads a model need a server keep `zoo clean` waiting
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        self._uvicorn = _draining_server(self.service)

    def run(self) -> bool:
        """Serve until `stop`, SIGTERM or Ctrl-C, and then give the requests that are in a few seconds more.

        Returns whether a thread is still busy with a request that was given up.
        """
        # uvicorn raises the signal again once it has drained, which by default would kill the process.
        with self._socket, handling(lambda *_: self.stop(), signal.SIGTERM, signal.SIGINT):
            try:
                self._socket.listen()
                logger.info(f"Serving {', '.join(self.service.pool.served)} at {self.url}")
                self.service.follower.start()
                self._uvicorn.run([self._socket])
            finally:
                is_idle = self.service.close(CLOSE_SECONDS)
        logger.info("Stopped")
        return not is_idle

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _draining_server(service: "Service") -> "uvicorn.Server":
    """uvicorn's server, with a deadline for the service's requests. uvicorn's own would end them with 500."""
    import uvicorn

    from zoo.serving.app import create_app

    class DrainingServer(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.stop_in(DRAIN_SECONDS)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(DRAIN_SECONDS + CLOSE_SECONDS),
    )
    return DrainingServer(config)


def _bind(host: str, port: int) -> socket.socket:
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    # A restart must not wait for old connections. On Windows it never does, and this option would take a used port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def key_for(host: str, is_waived: bool) -> str | None:
    key = read_key(KEY_VARIABLE)
    if not (key or is_waived or is_loopback(host)):
        raise InputError(
            f"other machines can reach {host!r}: set {KEY_VARIABLE} to a key for clients to send, or pass --no-key"
        )
    return key
