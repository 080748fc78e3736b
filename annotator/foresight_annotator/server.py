"""Construction of the ASGI app, and the server that runs it."""

import gc
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from foresight_annotator.address import ServerAddress, normalize_public_url
from foresight_annotator.api import create_admin_router, create_ranking_router
from foresight_annotator.auth import AuthMiddleware, make_error_response
from foresight_annotator.job import AnnotationJob
from foresight_annotator.pages import mount_pages
from foresight_train.preferences.database import StoreUnavailableError
from foresight_train.preferences.member_store import Member
from foresight_train.utils.config import format_validation_errors
from foresight_train.utils.errors import InputError
from foresight_train.utils.sockets import create_listening_socket

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 256 << 10


def create_app(job: AnnotationJob, address: ServerAddress) -> FastAPI:
    """Return the app: REST API, static files and pages, all behind authentication."""
    # FastAPI's documentation pages are disabled, because they load scripts from the internet.
    app = FastAPI(
        title="foresight-annotate", openapi_url="/api/openapi.json", docs_url=None, redoc_url=None
    )
    app.include_router(create_ranking_router(job))
    app.include_router(create_admin_router(job, address))
    app.mount("/ui", StaticFiles(directory=Path(__file__).with_name("ui")))
    mount_pages(app, job, address)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(AuthMiddleware, members=job.members, address=address)

    @app.exception_handler(InputError)
    @app.exception_handler(RequestValidationError)
    async def handle_invalid_input(_: Request, error: Any) -> Response:
        if isinstance(error, InputError):
            return make_error_response(422, str(error))
        return make_error_response(422, format_validation_errors(error.errors()))

    @app.exception_handler(StoreUnavailableError)
    async def handle_store_unavailable(_: Request, error: Exception) -> Response:
        logger.info(f"Error: {error}")
        return make_error_response(503, "The rankings store is unavailable.")

    return app


def serve_annotator(
    job: AnnotationJob,
    admin: Member,
    host: str,
    port: int,
    public_url: str | None,
    on_listen: Callable[[str], None],
) -> None:
    """Serve `job` until interrupted.

    Args:
        job: The dataset, queue and members.
        admin: The member who gets a new link key. Their browser sessions stay valid.
        host: The address to listen on.
        port: The port to listen on; 0 selects a free one.
        public_url: The external URL behind a reverse proxy, or None.
        on_listen: Called with `admin`'s login URL once the socket is listening.
    """
    public_url = public_url and normalize_public_url(public_url)
    with create_listening_socket(host, port) as listener:
        address = ServerAddress(listener.getsockname()[0], listener.getsockname()[1], public_url)
        app = create_app(job, address)
        login_url = address.build_login_url(job.members.invite_member(admin, keep_sessions=True))
        logger.info(f"Listening on {address.host}, port {address.port}. Ctrl+C stops it.")
        on_listen(login_url)
        # An access log would record the keys in login URLs.
        config = uvicorn.Config(app, access_log=False, log_level="warning", ws="none")
        # Otherwise each full collection traverses Gradio and all scenes, and stalls every request.
        gc.freeze()
        uvicorn.Server(config).run([listener])
