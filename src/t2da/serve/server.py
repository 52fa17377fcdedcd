"""Listen on a port and serve an app."""

import asyncio
import socket

import h11
import uvicorn
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.h11_impl import H11Protocol

from t2da.errors import UserError
from t2da.serve.errors import make_error_response
from t2da.serve.settings import Access

KEEP_ALIVE_SECONDS = 120  # a slow control loop should not reconnect for every step
SHUTDOWN_SECONDS = 2  # for pending requests


class ReadTimeoutProtocol(H11Protocol):
    """Closes a connection whose request, headers and body, is incomplete after `read_timeout` seconds.

    Uvicorn's only timeout applies between requests, and any received byte cancels it.
    """

    read_timeout: float
    _read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_read_timer()

    def handle_events(self) -> None:
        super().handle_events()
        self._update_read_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._update_read_timer()

    def _update_read_timer(self) -> None:
        is_open = not self.transport.is_closing() and self.transport.get_protocol() is self  # not a WebSocket
        is_waiting = is_open and self.timeout_keep_alive_task is None
        if is_waiting and self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            self._read_timer = self._read_timer or self.loop.call_later(
                self.read_timeout, self._abort_request
            )
        elif self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _abort_request(self) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):  # no response has started
            detail = f"The request was not received in time: read_seconds is {self.read_timeout:g}."
            response = make_error_response(HTTPException(408, detail, {"Connection": "close"}))
            # Bypasses self.conn, which must still accept a response from the app.
            headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
            self.transport.write(b"HTTP/1.1 408 Request Timeout\r\n%s\r\n%s" % (headers, response.body))
        self.transport.close()


def bind_socket(access: Access, port: int) -> socket.socket:
    """Port 0 selects a free port. Connections are refused until the socket listens."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(
            access.host, port, type=socket.SOCK_STREAM
        )[0]
        # With the protocol stated, asyncio turns off Nagle's algorithm, which would add 40 ms to each step.
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {access.host} port {port} ({error}). Try another --port or --host."
        ) from None
    return listener


def get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: FastAPI) -> uvicorn.Server:
    """`app` is from `create_app`. Start the result with `run([listener])`."""
    limits = app.state.limits

    class Protocol(ReadTimeoutProtocol):
        read_timeout = limits.read_seconds

    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        http=Protocol,
        ws="websockets-sansio",
        ws_max_size=limits.request_bytes,
        ws_per_message_deflate=False,
        # A client that stalls within a message cannot answer a ping, so this is the read timeout.
        ws_ping_interval=limits.read_seconds,
        ws_ping_timeout=limits.read_seconds,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
