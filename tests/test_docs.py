"""The docs' examples run, their links resolve, and the generated pages are current."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import write_reference_docs
from PIL import Image

from foresight_train.cli import main
from foresight_train.serving.export import export_model

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Only these pages' shell examples are self-contained. The overrides fit them to small inputs.
SHELL_OVERRIDES = {
    "extending": {"train sft": "'format={frames: 2, image_size: [96, 64], longest_reason: 10}'"},
    "tutorial": {
        "write_example_bags.py": "--count 20",
        "foresight run": "warmup.steps=2 sft.steps=2 reward.steps=2 grpo.steps=2 "
        "grpo.batch_size=2 grpo.validation_scenes=2 proposals.train_scenes=4 eval.max_scenes=4",
    },
}


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """A directory with the files that the examples name."""
    directory, release = tmp_path_factory.mktemp("examples"), ROOT / "tests/released/0.3.0"
    shutil.copytree(release / "run", directory / "runs/demo-seed0")
    shutil.copytree(release / "run/checkpoints/reward", directory / "reward")
    shutil.copytree(release / "waypoint-policies", directory / "policy")
    shutil.copy(release / "dart/noise.json", directory)
    export_model(release / "run/checkpoints/grpo", directory / "planner")
    for name in "older.jpg", "newest.jpg":
        Image.new("RGB", (320, 240), "gray").save(directory / name)
    return directory


def run_shell_line(line, overrides, monkeypatch):
    words = shlex.split(" ".join([line, *(v for k, v in overrides.items() if k in line)]))
    with monkeypatch.context() as patch:
        if "=" in words[0]:
            patch.setenv(*words.pop(0).split("=", 1))
        if words[0] == "python":
            subprocess.run([sys.executable, *words[1:]], check=True)
        # Installing, and servers that run until they are stopped, are left out.
        elif words[0] == "foresight" and words[1] != "serve":
            main(words[1:])


@pytest.mark.parametrize(
    "name", [n for n, path in PAGES.items() if "```python" in path.read_text()]
)
def test_examples_run(name, example_files, tmp_path, monkeypatch):
    if name != "tutorial":  # The tutorial creates every file that it names.
        shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    namespace = {}
    for language, code in CODE_BLOCK.findall(PAGES[name].read_text()):
        if language == "python":
            # A block that starts with a file name is a module for the commands after it.
            if filename := re.match(r"# (\w+\.py)\n", code):
                Path(filename[1]).write_text(code)
            exec(compile(code, PAGES[name], "exec"), namespace)
        elif language == "sh" and name in SHELL_OVERRIDES:
            for line in code.replace("\\\n", " ").splitlines():
                run_shell_line(line, SHELL_OVERRIDES[name], monkeypatch)
    assert namespace


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page, broken = PAGES[name], []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", CODE_BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = Path(os.path.normpath(page.parent / file)) if file else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("filename", write_reference_docs.PAGES)
def test_generated_page_is_current(filename):
    expected = write_reference_docs.PAGES[filename]()
    assert (ROOT / "docs" / filename).read_text(encoding="utf-8") == expected
