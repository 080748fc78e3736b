"""Runs the annotation server in a subprocess, for the benchmark and the tests."""

import subprocess
import sys
from pathlib import Path
from typing import Any, Self

import httpx


class AnnotatorProcess:
    """A running `foresight-annotate` with the admin "lead" and extra command-line `options`."""

    def __init__(self, data: Path, rankings: str | Path, *options: Any, port: int = 0) -> None:
        arguments = "--data", data, "--rankings", rankings, "--name", "lead", *options
        self._command = [sys.executable, "-m", "foresight_annotator", *map(str, arguments)]
        self.port = port
        self.start()

    def start(self) -> None:
        """Start the server and wait for its login URL. A restart after `kill` reuses the port."""
        command = [*self._command, "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout is not None
        if not (line := self.process.stdout.readline()):
            raise RuntimeError("The annotation server exited before printing its login URL.")
        self.login_url = line.split()[-1]
        self.admin_key = self.login_url.partition("key=")[2]
        self.port = self.port or httpx.URL(self.login_url).port or 0
        self.url = f"http://127.0.0.1:{self.port}"

    def create_client(self, key: str | None = None) -> httpx.Client:
        """Return an HTTP client that authenticates with `key`, by default the admin's."""
        headers = {"Authorization": f"Bearer {key or self.admin_key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def invite_member(self, name: str) -> dict[str, str]:
        """Invite the annotator `name` and return their `key` and `link`."""
        with self.create_client() as admin:
            return admin.post("/api/admin/members", json={"name": name}).raise_for_status().json()

    def kill(self) -> None:
        """Send SIGKILL and wait for the process to exit."""
        self.process.kill()
        self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
