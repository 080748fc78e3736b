"""Frames stored as image files in a directory."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from foresight_train.scenes.log import NamedImage
from foresight_train.utils.errors import InputError


def list_image_files(directory: Path) -> list[Path]:
    """Return the JPEG and PNG files in `directory`, sorted, without hidden files."""
    return [
        path
        for path in sorted(directory.iterdir())
        if path.suffix.lower() in (".jpg", ".jpeg", ".png") and not path.name.startswith(".")
    ]


def read_image_files(paths: Sequence[Path], indices: Sequence[int]) -> Iterator[NamedImage]:
    """Lazily read the files at `indices` of `paths`."""
    return ((str(paths[index]), paths[index].read_bytes()) for index in indices)


def find_numbered_images(directory: Path) -> dict[int, Path]:
    """Map frame numbers, in increasing order, to the images whose stems are integers."""
    images: dict[int, Path] = {}
    for path in list_image_files(directory):
        if path.stem.isdecimal() and images.setdefault(number := int(path.stem), path) != path:
            raise InputError(f"{images[number]} and {path} are both frame {number}.")
    return dict(sorted(images.items()))


def check_no_missing_frames(
    directory: Path, images: dict[int, Path], frame_indices: Iterable[int]
) -> None:
    """Raise `InputError` with the expected file name if `images` lacks one of `frame_indices`."""
    for index in frame_indices:
        if index not in images:
            example = next(iter(images.values()), Path("0.jpg"))
            filename = f"{index:0{len(example.stem)}}{example.suffix}"
            raise InputError(f"{directory / filename} is missing, but has a pose.")
