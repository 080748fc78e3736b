"""Atomic writes, content digests, and the files that ship with the package."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from foresight_train.utils.errors import InputError


def check_output_path_is_empty(path: Path) -> None:
    """Raise InputError unless `path` is missing or an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another --out, or delete it first.")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to create, which is renamed to `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=f".{path.name}.partial-", dir=path.parent))
    try:
        yield directory / path.name
        (directory / path.name).replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(f"Cannot write {path}: {os.strerror(error.errno)}.") from None
        raise
    finally:
        shutil.rmtree(directory)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def open_durable_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write that is flushed to disk, so that it survives a power loss."""
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def compute_content_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file, or of the files directly in a directory."""
    digest = hashlib.sha256()
    for file_path in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
        with file_path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def compute_model_fingerprint(model: str | Path | None) -> str:
    """Return a hub name, or a directory's digest, since its weights can change under one name."""
    return compute_content_digest(Path(model)) if model and Path(model).is_dir() else str(model)


def list_bundled_files(directory: str) -> dict[str, Path]:
    """Return the shipped YAML files of `directory`, such as `recipes`, by their stems."""
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout has them beside it.
    root = package / "shipped" if (package / "shipped").is_dir() else package.parent
    return {path.stem: path for path in sorted((root / directory).glob("*.yaml"))}


def find_bundled_file(name_or_path: str | Path, directory: str, kind: str) -> Path:
    """Return the shipped file of that name, or else the path. `kind` names it in the error."""
    bundled = list_bundled_files(directory)
    path = bundled.get(str(name_or_path).lower(), Path(name_or_path))
    if not path.is_file():
        raise InputError(f"No {kind} '{name_or_path}'. Give a YAML file, or {', '.join(bundled)}.")
    return path
