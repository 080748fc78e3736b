"""Decoding selected frames of a video. Requires the `logs` extra."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from foresight_train.scenes.frame import to_jpeg
from foresight_train.scenes.log import NamedImage
from foresight_train.scenes.pose_trajectory import Timestamps
from foresight_train.utils.errors import InputError, require_extra

if TYPE_CHECKING:
    import av


class VideoReader:
    """Indexes a video's frames without decoding them.

    Args:
        source: The video's path or contents.
        name: Its name for error messages.
    """

    def __init__(self, source: Path | bytes, name: str) -> None:
        self._source = source
        self._name = name
        with self._open_stream() as (container, stream):
            packets = [(item.pts, item.is_discard) for item in container.demux(stream) if item.size]
            if stream.frames > len(packets):
                raise InputError(f"{name} is truncated: {len(packets)} of {stream.frames} frames.")
            displayed_pts = [pts for pts, is_discarded in packets if not is_discarded]
            self._pts = sorted(pts for pts in displayed_pts if pts is not None)
            if not displayed_pts or len(self._pts) < len(displayed_pts):
                raise InputError(f"{name} has no frame timestamps. Convert it to MP4.")
            ticks = np.array(self._pts) - self._pts[0]
            self.timestamps: Timestamps = ticks * float(stream.time_base or 0)
            """Each frame's time in seconds since the first frame."""

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
        require_extra("av", "logs")
        import av

        source, name = self._source, self._name
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            try:
                # A playlist with a video's suffix must not be able to open other files or URLs.
                with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as video:
                    if not video.streams.video:
                        raise InputError(f"{name} has no video stream.")
                    yield video, video.streams.video[0]
            except av.FFmpegError as error:
                raise InputError(f"{name} is corrupt or truncated: {error.strerror}") from None

    def read_frames(self, indices: Sequence[int]) -> Iterator[NamedImage]:
        """Yield the frames at increasing `indices` as JPEG, with the display rotation applied."""
        with self._open_stream() as (container, stream):
            stream.cctx.thread_type = "AUTO"
            frames = container.decode(stream)
            for index in indices:
                name = f"{self._name}, frame {index}"
                frame = next((frame for frame in frames if frame.pts == self._pts[index]), None)
                if frame is None or frame.is_corrupt:
                    raise InputError(f"{name} cannot be decoded.")
                pixels = np.rot90(frame.to_ndarray(format="bgr24"), round(frame.rotation / 90))
                yield name, to_jpeg(pixels)
