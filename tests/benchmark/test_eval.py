"""`foresight eval` on predictions files: scoring, input errors and exports."""

import csv
import json
import math
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from scipy.spatial.distance import directed_hausdorff

from foresight_train.benchmark.baselines import compute_goal_mean_plans
from foresight_train.benchmark.cases import EvalCase
from foresight_train.benchmark.evaluate import evaluate
from foresight_train.geometry.distances import compute_frechet_distance, compute_hausdorff_distance

LINE = np.linspace((0.5, 1), (0.5, 0.5), 10)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_rows(directory):
    rows = json.loads((directory / "results.json").read_text())["rows"]
    return {row["name"]: row for row in rows}


@pytest.fixture
def data_path(tmp_path):
    records = [{"id": id, "trajectory": LINE.tolist(), "goal": "<b>go</b>"} for id in "abcd"]
    return write_lines(tmp_path / "truth.jsonl", records)


def test_missing_and_invalid_plans_are_scored_not_dropped(data_path, tmp_path, run_cli):
    records = [
        {"id": "a", "trajectory": (LINE + np.array([0.1, 0])).tolist()},
        {"id": "b", "trajectory": [[0.5, 1], [0.5, 0.5]]},
        {"id": "c", "trajectory": "left"},
    ]
    path = write_lines(tmp_path / "<i>mine.jsonl", records)
    output = run_cli(
        "eval", "--data", data_path, "--predictions", path, "--out", tmp_path / "out"
    ).out
    row = read_rows(tmp_path / "out")["<i>mine"]
    assert (row["n"], row["invalid"]["mean"]) == (4, 0.5)
    assert row["hausdorff"]["mean"] == pytest.approx((0.1 + 2 * math.sqrt(2)) / 4)
    assert row["hausdorff_median"]["mean"] == pytest.approx((0.1 + math.sqrt(2)) / 2)
    assert "lacks 1 of these scenes" in output
    report = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;go" in report
    assert "<b>go" not in report
    assert "<i>" not in report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ('{"id":"a","trajectory":null}\n{"id":"a","trajectory":null}', "line 2 repeats the id"),
        ('{"id":"z","trajectory":null}', "line 1: the data has no id 'z'"),
        (
            '{"id":"a","trajectory":[[160,239],[160,120]]}',
            "line 1: the trajectory looks like pixels",
        ),
        ('{"id":"a","path":[[0,1]]}', "line 1: trajectory: Field required"),
        ('{"id":"a","trajectory":[[0,', "line 1 is not one JSON object"),
        (" " * 2**21, "line 1 is over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_predictions_file_is_rejected(
    data_path, tmp_path, run_cli_expecting_error, text, message
):
    (tmp_path / "mine.jsonl").write_text(text)
    options = "--predictions", tmp_path / "mine.jsonl", "--out", tmp_path / "out"
    assert message in run_cli_expecting_error("eval", "--data", data_path, *options)
    assert not (tmp_path / "out").exists()


def test_pixel_coordinates_in_expert_plans_are_rejected(tmp_path, run_cli_expecting_error):
    data_path = write_lines(tmp_path / "truth.jsonl", [{"id": 1, "trajectory": [[9, 90], [9, 9]]}])
    assert "line 1: the trajectory looks like pixels" in run_cli_expecting_error(
        "eval", "--data", data_path, "--out", tmp_path / "out"
    )


def test_predictions_with_bom_and_crlf_are_accepted(data_path, tmp_path, run_cli):
    path = tmp_path / "mine.jsonl"
    path.write_text(data_path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    run_cli("eval", "--data", data_path, "--predictions", path, "--out", tmp_path / "out")
    assert read_rows(tmp_path / "out")["mine"]["hausdorff"]["high"] == 0


def test_scoring_files_does_not_import_torch_datasets_or_scipy_stats(data_path, tmp_path):
    script = (
        "import sys; from foresight_train.cli import main; main(); "
        "print(any(name in sys.modules for name in ('torch', 'datasets', 'scipy.stats')))"
    )
    arguments = "eval", "--data", data_path, "--predictions", data_path, "--out", tmp_path / "out"
    output = subprocess.check_output([sys.executable, "-c", script, *arguments])
    assert output.split()[-1] == b"False"


def test_evaluate_accepts_str_paths(data_path, tmp_path):
    results = evaluate(str(data_path), str(tmp_path / "out"), predictions=[str(data_path)])
    assert results.get_row("truth").metrics["hausdorff"].mean == 0
    assert list(read_rows(tmp_path / "out")) == ["straight", "truth"]


def test_goal_mean_averages_by_goal_and_falls_back_to_the_overall_mean():
    def make_case(goal, value):
        return EvalCase("id", "episode", "train", goal, np.full((10, 2), value))

    train_cases = [make_case("left", 0.1), make_case("left", 0.3), make_case("right", 0.8)]
    means = compute_goal_mean_plans([make_case("left", 1), make_case("new", 1)], train_cases)
    assert [plan[0, 0] for plan in means] == pytest.approx([0.2, 0.4])


def test_rescoring_saved_predictions_reproduces_the_table(
    world_dataset, tiny_model_directory, tmp_path, run_cli
):
    model_output, rescored_output = tmp_path / "first", tmp_path / "second"
    options = "--model", f"m={tiny_model_directory}", "--refinements", 2, "--temperature", 1
    run_cli("eval", "--data", world_dataset.directory, *options, "--out", model_output)
    rows = read_rows(model_output)
    assert list(rows) == ["straight", "goal-mean", "m-k0", "m-k1", "m"]
    assert {row["n"] for row in rows.values()} == {12}
    assert rows["m-k0"]["hausdorff"] != rows["m"]["hausdorff"]
    assert "Rejected" in (model_output / "report.html").read_text()
    files = sorted((model_output / "predictions").glob("m*"))
    run_cli(
        "eval", "--data", world_dataset.directory, "--predictions", *files, "--out", rescored_output
    )
    for row in rows.values():
        row.pop("tokens", None), row.pop("latency", None)
    assert read_rows(rescored_output) == rows


def test_batched_distances_match_reference_implementations():
    first, second = np.random.default_rng(0).random((2, 600, 10, 2))

    def compute_reference_frechet(plan_a, plan_b):
        @cache
        def compute_prefix_distance(i, j):
            neighbors = (i - 1, j), (i, j - 1), (i - 1, j - 1)
            before = [
                compute_prefix_distance(*indices) for indices in neighbors if min(indices) >= 0
            ]
            return max(math.dist(plan_a[i], plan_b[j]), min(before, default=0))

        return compute_prefix_distance(9, 9)

    def compute_reference_hausdorff(plan_a, plan_b):
        return max(directed_hausdorff(plan_a, plan_b)[0], directed_hausdorff(plan_b, plan_a)[0])

    assert compute_hausdorff_distance(first, second) == pytest.approx(
        list(map(compute_reference_hausdorff, first, second, strict=True))
    )
    assert compute_frechet_distance(first, second) == pytest.approx(
        list(map(compute_reference_frechet, first, second, strict=True))
    )


def test_category_tables_and_paired_differences_match_known_offsets(tmp_path, run_cli):
    shifts = np.random.default_rng(0).uniform(0, 0.3, 40)
    cases = [{"id": i, "trajectory": LINE.tolist(), "category": "ab"[i % 2]} for i in range(40)]
    files = [
        write_lines(
            tmp_path / f"{name}.jsonl",
            ({"id": i, "trajectory": np.add(LINE, (s, 0)).tolist()} for i, s in enumerate(offsets)),
        )
        for name, offsets in (("old", shifts + 0.01), ("new", shifts))
    ]
    data_path = write_lines(tmp_path / "truth.jsonl", cases)
    run_cli("eval", "--data", data_path, "--predictions", *files, "--out", tmp_path / "out")
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    new = results["categories"]["b"]["rows"][-1]
    assert (new["n"], new["endpoint"]["mean"]) == (20, pytest.approx(shifts[1::2].mean()))
    assert new["hausdorff_p90"]["mean"] == pytest.approx(np.quantile(shifts[1::2], 0.9))
    paired = results["tables"]["Paired differences"]["rows"][-1]
    assert paired["name"] == "new vs old"
    assert list(paired["hausdorff"].values()) == pytest.approx([-0.01] * 3)
    assert paired["change"]["mean"] == pytest.approx(-0.01 / (shifts.mean() + 0.01))


def test_row_names_are_escaped_in_every_export_format(data_path, tmp_path, run_cli):
    path, output_directory = tmp_path / "=a|b_c&[d](e).jsonl", tmp_path / "out"
    path.write_text(data_path.read_text())
    run_cli("eval", "--data", data_path, "--predictions", path, "--out", output_directory)
    lines = csv.DictReader((output_directory / "results.csv").read_text().splitlines())
    assert f"'{path.stem}" in {line["row"] for line in lines}
    assert r"| =a\|b\_c\&[d]\(e) | 4 |" in (output_directory / "results.md").read_text()
    assert r"=a\textbar{}b\_c\&[d](e) & 4 &" in (output_directory / "results.tex").read_text()
