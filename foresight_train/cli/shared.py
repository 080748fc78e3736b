"""Argument parsing and output that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foresight_train.reporting.results import Results
    from foresight_train.utils.config import Config


def parse_config[C: Config](
    config_class: type[C], overrides: Sequence[str] = (), /, **values: object
) -> C:
    """Build a config from option `values` and `key=value` overrides, or raise InputError."""
    from foresight_train.utils.config import apply_overrides, validate_record

    return validate_record(config_class, apply_overrides(values, overrides), "Options")


def parse_named_source(argument: str) -> tuple[str, str]:
    """Split `NAME=MODEL` into a row name and a model source. A bare source gets a default name."""
    from foresight_train.models.backends.sources import get_model_display_name, is_endpoint

    name, separator, source = argument.partition("=")
    is_named = separator and not is_endpoint(argument) and not Path(argument).exists()
    return (name, source) if is_named else (get_model_display_name(argument), argument)


def print_report(results: Results, output_directory: Path) -> None:
    """Print the results table and the path of its HTML report."""
    from foresight_train.reporting.tables import print_results

    print_results(results)
    print(f"Report: {output_directory.absolute() / 'report.html'}")


def print_listening_url(url: str) -> None:
    """Print a server's URL, flushed so that a parent process can wait for the line."""
    print(f"Listening on {url}", flush=True)
