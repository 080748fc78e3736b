"""Write an experiment's tables in every format, and report.html with its images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foresight_train.reporting import tables
from foresight_train.reporting.exports import write_tables
from foresight_train.reporting.pages import encode_data_url, render_page
from foresight_train.reporting.results import Results
from foresight_train.utils.files import write_text


def build_template_context(results: Results, images: Mapping[str, Path]) -> dict[str, Any]:
    """Return the arguments of the macros in table.html. `images` maps captions to image files."""
    return {
        "results": results,
        "cells": tables.format_primary_table(results),
        "metric": tables.select_primary_metrics(results)[0],
        "tables": list(tables.iter_secondary_tables(results)),
        "images": {caption: encode_data_url(path) for caption, path in images.items()},
    }


def write_experiment_report(
    title: str,
    results: Results,
    output_directory: Path,
    images: Mapping[str, Path] | None = None,
    links: Mapping[str, str] | None = None,
) -> Results:
    """Write report.html and the exported tables in `output_directory`, and return `results`.

    `images` maps captions to the image files to embed, and `links` maps link texts to URLs.
    """
    context = build_template_context(results, images or {})
    page = render_page("experiment.html", title=title, links=links, **context)
    write_text(output_directory / "report.html", page)
    write_tables(results, output_directory)
    return results
