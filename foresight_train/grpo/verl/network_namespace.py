"""A child process that dies with this one, and that can be kept off the network.

Ray and torch open ports without authentication, and torch's listens on every interface.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from foresight_train.utils.errors import InputError

_PARENT_DEATH_PREFIX = ["setpriv", "--pdeathsig", "KILL"]
_UNSHARE_PREFIX = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
# The shell stays as process 1, whose exit ends all the others. Host names resolve from
# /etc/hosts alone, since a resolver's socket would reach the network.
_LOOPBACK_ONLY = """
PATH=$PATH:/usr/sbin:/sbin ip link set lo up || exit
mount --bind "$0" /etc/nsswitch.conf || exit
"$@"
exit
"""


def _build_isolation_prefix(scratch_directory: Path) -> list[str]:
    (resolver := scratch_directory / "nsswitch.conf").write_text("hosts: files\n")
    prefix = [*_UNSHARE_PREFIX, "sh", "-c", _LOOPBACK_ONLY, str(resolver)]
    probe = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if probe.returncode:
        raise InputError(
            f"Cannot give verl a network of its own: {probe.stderr.strip()}. Allow user "
            "namespaces and install iproute2; or, on a network that you trust, set "
            "verl.isolate=false."
        )
    return prefix


def run_child_process(
    command: Sequence[str],
    variables: Mapping[str, str],
    log_path: Path,
    scratch_directory: Path,
    isolate_network: bool,
) -> int:
    """Run `command` with the extra environment `variables`, and return its exit status.

    Its stdout goes to `log_path`. SIGTERM in this process closes its stdin.
    """
    if not shutil.which(_PARENT_DEATH_PREFIX[0]):
        raise InputError("The verl runner needs Linux, with util-linux installed.")
    command = [
        *_PARENT_DEATH_PREFIX,
        *(_build_isolation_prefix(scratch_directory) if isolate_network else []),
        *command,
    ]
    with (
        log_path.open("a") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, env={**os.environ, **variables}
        ) as child,
    ):
        # `unshare` forwards no signals. Leaving the block closes stdin and awaits the checkpoint.
        try:
            return child.wait()
        except KeyboardInterrupt:
            child.kill()
            raise


def send_sigterm_on_stdin_eof() -> None:
    """In the child process, turn end-of-file on stdin into SIGTERM."""

    def wait_for_eof(stdin: int) -> None:
        os.read(stdin, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_eof, args=[sys.stdin.fileno()], daemon=True).start()
