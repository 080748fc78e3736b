import json

import pytest

from foresight_train.utils.config import Config, read_manifest
from foresight_train.utils.errors import InputError


class ExampleManifest(Config):
    version: int
    width_meters: float


MIGRATIONS = {
    1: lambda values: {"width_centimeters": values["width"]},
    2: lambda values: {"width_meters": values["width_centimeters"] / 100},
}


@pytest.mark.parametrize(
    "values",
    [
        {"version": 1, "width": 50},
        {"version": 2, "width_centimeters": 50},
        {"version": 3, "width_meters": 0.5},
    ],
)
def test_manifest_is_migrated_in_memory_to_the_current_version(values, tmp_path):
    (path := tmp_path / "manifest.json").write_text(json.dumps(values))
    manifest = read_manifest(path, ExampleManifest, 3, MIGRATIONS)
    assert manifest == ExampleManifest(version=3, width_meters=0.5)
    assert json.loads(path.read_text()) == values


@pytest.mark.parametrize(
    ("values", "message"), [({"version": 4}, "Upgrade"), ({"version": 1}, "damaged")]
)
def test_newer_or_incomplete_manifest_is_rejected(values, message, tmp_path):
    (path := tmp_path / "manifest.json").write_text(json.dumps(values))
    with pytest.raises(InputError, match=message):
        read_manifest(path, ExampleManifest, 3, MIGRATIONS)
