"""Serving an HTTP API: without a key on loopback, and only with one on other addresses."""

import ipaddress
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from foresight_train.utils.config import format_validation_errors
from foresight_train.utils.errors import InputError
from foresight_train.utils.sockets import create_listening_socket

API_KEY_ENV_VAR = "FORESIGHT_SERVE_KEY"


def read_api_key_from_env() -> str:
    """Return the server's API key, or an empty string if none is set."""
    return os.environ.get(API_KEY_ENV_VAR, "").strip()


class _AuthMiddleware:
    """Rejects a request before its body is read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check_headers(Headers(scope=scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send)

    def _check_headers(self, headers: Headers) -> Response | None:
        if not self._key:
            # Any web page can post to loopback, and browsers then send an Origin header.
            detail = f"A web page may call this server only with a key: set ${API_KEY_ENV_VAR}."
            return JSONResponse({"detail": detail}, 403) if "origin" in headers else None
        authorization = headers.get("authorization", "").encode()
        if secrets.compare_digest(authorization, f"Bearer {self._key}".encode()):
            return None
        return JSONResponse({"detail": "Send the key as 'Authorization: Bearer KEY'."}, 401)


def create_authenticated_app(title: str, key: str, max_body_bytes: int) -> FastAPI:
    """Return an app that requires `key` unless it is empty, and reports bad input as status 422."""
    # FastAPI's documentation pages load scripts from the internet.
    app = FastAPI(title=title, docs_url=None, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    app.add_middleware(_AuthMiddleware, key=key)

    @app.exception_handler(InputError)
    @app.exception_handler(RequestValidationError)
    async def handle_bad_input(_: Request, error: Any) -> Response:
        detail = (
            error if isinstance(error, InputError) else format_validation_errors(error.errors())
        )
        return JSONResponse({"detail": str(detail)}, 422)

    return app


def serve_app(
    create_app: Callable[[str], FastAPI],
    host: str,
    port: int,
    on_listen: Callable[[str], None],
    work: Callable[[], None] | None = None,
) -> None:
    """Serve until the process is stopped, or until `work` returns.

    Args:
        create_app: Gets the API key. It is called after the address has been checked.
        on_listen: Gets the server's URL once the app exists.
    """
    key = read_api_key_from_env()
    with create_listening_socket(host, port) as listener:
        address, port, *_ = listener.getsockname()
        if not key and not ipaddress.ip_address(address).is_loopback:
            raise InputError(f"To listen on {host}, set ${API_KEY_ENV_VAR} to a key for clients.")
        app = create_app(key)
        on_listen(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
        if work is None:
            _create_server(app).run([listener])
            return
        with serve_in_background(app, listener):
            work()


def _create_server(app: FastAPI) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))


@contextmanager
def serve_in_background(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    """Serve `app` from another thread for the duration of the block."""
    server = _create_server(app)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
