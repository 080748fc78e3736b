import sys

import pytest

from foresight_train.utils.errors import InputError
from foresight_train.utils.extensions import import_object


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_module_in_working_directory_is_the_same_by_name_and_by_path(tmp_path):
    (tmp_path / "lab_extension.py").write_text("VALUE = object()\n")
    assert import_object("lab_extension:VALUE") is import_object("lab_extension.py:VALUE")


@pytest.mark.parametrize(
    ("import_path", "message"),
    [
        ("json.py:loads", "already refers to another file"),
        ("absent.py:name", "absent"),
        ("json:absent", "no attribute 'absent'"),
        ("json", "MODULE:NAME"),
    ],
)
def test_unusable_import_path_is_an_input_error(import_path, message, tmp_path):
    (tmp_path / "json.py").write_text("loads = None\n")
    with pytest.raises(InputError, match=message):
        import_object(import_path)
