import json
import subprocess
import sys
from pathlib import Path


def test_benchmark_runs_both_sides_and_writes_results(world_dataset, tmp_path):
    script = Path(__file__).parents[1] / "scripts" / "bench.py"
    options = "--scenes", "500", "--data", world_dataset.directory, "--out", tmp_path
    subprocess.run([sys.executable, script, "score", *options], check=True)
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert row["speedup"]["mean"] == row["peer_seconds"]["mean"] / row["ours_seconds"]["mean"]
    assert min(row["ours_gb"]["mean"], row["peer_gb"]["mean"]) > 0
