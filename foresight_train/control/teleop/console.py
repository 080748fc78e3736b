"""The teleoperation server. The page's requests clock the environment, which pauses otherwise."""

import base64
import io
import queue
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi.responses import FileResponse
from PIL import Image
from pydantic import Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from foresight_train.utils.config import Config
from foresight_train.utils.http import serve_in_background
from foresight_train.utils.sockets import create_listening_socket

_TICK_TIMEOUT_SECONDS = 1.0


class KeyboardState(Config):
    """The operator's input, which the page posts at each tick."""

    speed: float = Field(0, ge=-1, le=1)
    """Forward speed, as a fraction of its limit."""
    turn: float = Field(0, ge=-1, le=1)
    """Turn rate to the left, as a fraction of its limit."""
    pushes: bool = True
    """Whether perturbations are enabled."""

    @property
    def command(self) -> np.ndarray | None:
        """The action (speed, turn), or None while no key is pressed."""
        return np.array([self.speed, self.turn], np.float32) if self.speed or self.turn else None


class TeleopConsole:
    """Passes key states from the server's threads to the environment's thread, and frames back."""

    def __init__(self) -> None:
        self._ticks: queue.Queue[tuple[KeyboardState, Future[None]]] = queue.Queue(1)
        self._pending_tick: Future[None] | None = None
        self._response: dict[str, Any] = {"status": "Starting."}

    def show_frame(self, frame: np.ndarray, **fields: Any) -> None:
        """Answer the pending tick with the RGB `frame` and the page's status `fields`."""
        buffer = io.BytesIO()
        Image.fromarray(frame).save(buffer, "PNG")
        image_url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        self._response = fields | {"image": image_url}
        if tick := self._pending_tick:
            self._pending_tick = None
            tick.set_result(None)

    def wait_for_keys(self) -> KeyboardState:
        """Block until the page's next tick, which the next `show_frame` call answers."""
        while True:
            keys, tick = self._ticks.get()
            if tick.set_running_or_notify_cancel():
                self._pending_tick = tick
                return keys

    def handle_tick(self, keys: KeyboardState) -> dict[str, Any]:
        """Submit `keys` and return the next frame, or the previous frame after a timeout."""
        tick: Future[None] = Future()
        try:
            self._ticks.put_nowait((keys, tick))
            tick.result(_TICK_TIMEOUT_SECONDS)
        except queue.Full, TimeoutError:
            tick.cancel()  # A stale key state must not move the robot.
            return self._response | {"status": "Waiting for the robot."}
        return self._response


@contextmanager
def open_console(port: int = 0) -> Iterator[tuple[TeleopConsole, str]]:
    """Serve the page on loopback, and yield the console and its URL.

    The URL has a random path, so that other pages in the browser cannot send commands.
    """
    console, base_path = TeleopConsole(), f"/{secrets.token_urlsafe(16)}/"
    app = FastAPI(openapi_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=1024)
    app.get(base_path)(lambda: FileResponse(Path(__file__).with_name("page.html")))
    app.post(f"{base_path}tick")(console.handle_tick)
    with create_listening_socket("127.0.0.1", port) as listener, serve_in_background(app, listener):
        yield console, f"http://127.0.0.1:{listener.getsockname()[1]}{base_path}"
