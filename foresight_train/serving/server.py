"""The HTTP server around a `Planner`."""

import asyncio
import math
import queue
import time
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import FastAPI, Form, HTTPException, UploadFile
from starlette.concurrency import run_in_threadpool

from foresight_train.serving.batching import MAX_QUEUE_SIZE, RequestBatcher
from foresight_train.serving.planner import Planner
from foresight_train.utils.http import create_authenticated_app, serve_app

MAX_BODY_BYTES = 32 << 20


def create_app(planner: Planner, batch_size: int = 32, api_key: str = "") -> FastAPI:
    """Return the app with `POST /plan` and `GET /health`."""
    app = create_authenticated_app("foresight serve", api_key, MAX_BODY_BYTES)
    batcher = RequestBatcher(planner, batch_size)

    @app.get("/health")
    async def get_health() -> dict[str, int]:
        return {"requests": batcher.request_count, "batches": batcher.batch_count}

    @app.post("/plan")
    async def create_plan(
        images: list[UploadFile],
        goal: Annotated[str, Form()],
        deadline: Annotated[float | None, Form()] = None,
        seed: Annotated[int, Form(ge=0)] = 0,
    ) -> dict[str, Any]:
        files = [await image.read() for image in images]
        state = await run_in_threadpool(planner.create_rollout_state, files, goal, deadline, seed)
        try:
            pending = batcher.submit_request(state)
        except queue.Full:
            detail = f"{MAX_QUEUE_SIZE} requests are waiting."
            raise HTTPException(429, detail, {"Retry-After": "1"}) from None
        await asyncio.wrap_future(pending.first_plan_future)
        remaining = max(0, state.deadline - time.monotonic())
        finished = asyncio.wrap_future(pending.finished_future)
        await asyncio.wait([finished], timeout=None if math.isinf(remaining) else remaining)
        if finished.done():
            finished.result()
        return (await run_in_threadpool(planner.get_latest_plan, state)).to_json_dict()

    return app


def serve_planner(
    load_planner: Callable[[], Planner],
    host: str,
    port: int,
    batch_size: int,
    on_listen: Callable[[str], None],
) -> None:
    """Check the address, load the planner, pass the URL to `on_listen`, and serve until stopped."""
    serve_app(lambda key: create_app(load_planner(), batch_size, key), host, port, on_listen)
