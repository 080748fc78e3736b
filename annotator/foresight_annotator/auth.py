"""Authentication and authorization for every page, image and API request."""

import re
from urllib.parse import SplitResult, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foresight_annotator.address import ServerAddress
from foresight_train.preferences.database import StoreUnavailableError
from foresight_train.preferences.member_store import MemberStore

_SESSION_SECONDS = 90 * 24 * 3600
# Allow only the Gradio routes that the pages need, which excludes upload, file and proxy routes.
_GRADIO_PAGE = r"/|/config|/theme\.css|/(assets|static)/.+"
_ADMIN_PAGE = rf"/admin({_GRADIO_PAGE}|/gradio_api/run/\w+/?)"
_ALLOWED_ROUTES = re.compile(rf"/(api|ui)/.+|{_GRADIO_PAGE}|{_ADMIN_PAGE}")
_ADMIN_PREFIXES = ("/admin", "/api/admin")
_NEW_LINK_HINT = "An admin can make a new one."
_DEFAULT_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "style-src 'self' 'unsafe-inline'; script-src 'self' 'unsafe-inline' 'unsafe-eval'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def make_error_response(status_code: int, message: str) -> Response:
    """Return a JSON error in FastAPI's format."""
    return JSONResponse({"detail": message}, status_code)


def _apply_public_url(scope: Scope, public_url: SplitResult) -> None:
    """Rewrite `scope` to match `public_url`, because Gradio builds its URLs from the scope."""
    # Some proxies strip the path prefix and others forward it.
    if not f"{scope['path']}/".startswith(f"{public_url.path}/"):
        scope["path"] = public_url.path + scope["path"]
    scope["root_path"] = public_url.path
    headers = MutableHeaders(scope=scope)
    headers["x-forwarded-host"] = public_url.netloc
    headers["x-forwarded-proto"] = public_url.scheme


class AuthMiddleware:
    """Checks keys, roles and the route allowlist, and adds security headers to responses."""

    def __init__(self, app: ASGIApp, members: MemberStore, address: ServerAddress) -> None:
        self._app = app
        self._members = members
        self._address = address

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if self._address.public_url:
            _apply_public_url(scope, urlsplit(self._address.public_url))
        try:
            response = await run_in_threadpool(self._authorize_request, Request(scope))
        except StoreUnavailableError:
            response = make_error_response(503, "The rankings store is unavailable.")
        await (response or self._app)(scope, receive, send_with_headers)

    def _authorize_request(self, request: Request) -> Response | None:
        """Return an error or redirect, or set `request.state.member` and return None to proceed."""
        path = request.scope["path"].removeprefix(self._address.path_prefix)
        if path == "/join":
            return self._create_session(request.query_params.get("key", ""))
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        cookie = request.cookies.get(self._address.cookie_name, "")
        member = self._members.authenticate_key(token if scheme.lower() == "bearer" else cookie)
        if member is None:
            return make_error_response(401, f"Open your personal link to log in. {_NEW_LINK_HINT}")
        fetch_site = request.headers.get("sec-fetch-site", "same-origin")
        if request.method not in ("GET", "HEAD") and fetch_site != "same-origin":
            return make_error_response(403, "Cross-site requests are not allowed.")
        if path.startswith(_ADMIN_PREFIXES) and member.role != "admin":
            return make_error_response(403, "This route requires the admin role.")
        if path in ("", "/admin"):
            return RedirectResponse(f"{self._address.path_prefix}{path}/")
        if not _ALLOWED_ROUTES.fullmatch(path):
            return make_error_response(404, "Not Found")
        request.state.member = member
        return None

    def _create_session(self, link_key: str) -> Response:
        if not (key := self._members.create_session_key(link_key)):
            return make_error_response(401, f"This link is no longer valid. {_NEW_LINK_HINT}")
        address, response = self._address, RedirectResponse("./", 303)
        secure, path = address.url.startswith("https:"), address.path_prefix or "/"
        response.set_cookie(
            address.cookie_name, key, _SESSION_SECONDS, path=path, secure=secure, httponly=True
        )
        return response
