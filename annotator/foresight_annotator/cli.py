"""The `foresight-annotate` command."""

import getpass
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from foresight_train.utils.logging import run_command

app = App(name="foresight-annotate", result_action="return_value")


@app.default
def run_annotate_command(
    *,
    data: Path,
    rankings: str,
    name: str | None = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**16))] = 7860,
    public_url: str | None = None,
    overlap: float = 1,
    lease_minutes: float = 10,
    gold_every: int = 10,
) -> None:
    """Serve the ranking app and print your personal link. Invite others on the admin page.

    Parameters
    ----------
    data
        The dataset directory.
    rankings
        The store that `foresight prefs propose` filled: a SQLite file or a PostgreSQL URL.
    name
        Your annotator and admin name; by default, your operating system user name.
    host
        The address to listen on. A personal link is required on every address.
    port
        The port to listen on. 0 selects a free port.
    public_url
        The external URL behind a reverse proxy, such as https://lab.example/rank.
    overlap
        Mean number of annotators per task. At 1.2, 20% of the tasks get a second annotator.
    lease_minutes
        How long an assigned task is reserved for its annotator.
    gold_every
        Every n-th task of an annotator is a gold task, while they have any left. 0 disables it.
    """
    from foresight_annotator import server
    from foresight_annotator.job import AnnotationJob
    from foresight_train.preferences.member_store import Member
    from foresight_train.preferences.queue import QueueConfig
    from foresight_train.utils.config import validate_record

    values = {"overlap": overlap, "lease_minutes": lease_minutes, "gold_every": gold_every}
    config = validate_record(QueueConfig, values, "Options")
    admin = validate_record(Member, {"name": name or getpass.getuser(), "role": "admin"}, "Options")
    job = AnnotationJob(data, rankings, config)
    server.serve_annotator(
        job, admin, host, port, public_url, lambda url: print(f"Open {url}", flush=True)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with `arguments`, or with `sys.argv` by default."""
    run_command(app, arguments)
