"""The server's listening address and the URLs derived from it."""

import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from foresight_train.utils.errors import InputError


def normalize_public_url(url: str) -> str:
    """Validate the --public-url value `url` and return it without a trailing slash."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise InputError(f"--public-url must look like https://lab.example/rank, not '{url}'.")
    return parts.geturl().rstrip("/")


@dataclass(frozen=True)
class ServerAddress:
    """Where the server listens, and where clients reach it."""

    host: str
    """The IP address that the socket is bound to."""
    port: int
    public_url: str | None = None
    """The external URL of the app behind a reverse proxy."""

    @property
    def url(self) -> str:
        """The base URL for clients, without a trailing slash."""
        address = ipaddress.ip_address(self.host)
        literal = f"[{address}]" if address.version == 6 else str(address)
        name = socket.gethostname() if address.is_unspecified else literal
        return self.public_url or f"http://{name}:{self.port}"

    @property
    def path_prefix(self) -> str:
        """The path component of `url`; empty unless `public_url` has one."""
        return urlsplit(self.url).path

    @property
    def cookie_name(self) -> str:
        """The session cookie's name. It includes the port, because cookies are scoped by host."""
        return f"foresight-{self.port}"

    def build_login_url(self, key: str) -> str:
        """Return the personal link that logs a browser in with `key`."""
        return f"{self.url}/join?key={key}"
