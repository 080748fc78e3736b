import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("uv"), reason="building the wheel needs uv")
def test_wheel_contains_every_file_that_a_run_reads(tmp_path):
    project = Path(__file__).parents[1]
    subprocess.run(["uv", "build", "--quiet", "--out-dir", tmp_path, project], check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    installed = {path.name for path in site.iterdir() if "dist-info" not in path.name}
    assert installed == {"foresight_train", "foresight_annotator"}
    assert (site / "foresight_annotator/ui/rank.js").is_file()
    script = """
from foresight_train.utils.files import list_bundled_files
from foresight_train.preferences.store import RankingStore
RankingStore("rankings.db").rankings()
print(list_bundled_files("recipes")["demo"])
print(list_bundled_files("data/rigs")["scand"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert [Path(line).is_relative_to(site) for line in output.splitlines()] == [True, True]
    for template in project.glob("foresight_train/**/*.html"):
        assert (site / template.relative_to(project)).is_file()
