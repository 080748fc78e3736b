import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import foresight_train


def test_importing_the_package_loads_no_heavy_library():
    script = "import sys, foresight_train; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("name", foresight_train.__all__)
def test_public_name_resolves_and_is_documented(name):
    value = getattr(foresight_train, name)
    assert (value.__name__, bool(value.__doc__)) == (name, True)
    assert name in dir(foresight_train)


def test_version_equals_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    assert foresight_train.__version__ == project["project"]["version"]
