"""Listening sockets."""

import socket

from foresight_train.utils.errors import InputError


def create_listening_socket(host: str, port: int) -> socket.socket:
    """Bind a TCP socket, or raise InputError. Port 0 selects a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}") from None
    # Accepted sockets inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
