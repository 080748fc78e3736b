"""Recorded episodes and their safetensors file format."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from foresight_train.control.protocol import Observations
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import open_durable_file

FORMAT_VERSION = 1
RECORDING_SUFFIX = ".episode"
_OBSERVATION_PREFIX = "observations."


def compute_window_indices(starts: Tensor, length: int, last_index: Tensor | int) -> Tensor:
    """Return [len(starts), length] consecutive indices from each start, clamped to `last_index`."""
    indices = starts[:, None] + torch.arange(length)
    return indices.minimum(torch.as_tensor(last_index).reshape(-1, 1))


@dataclass(frozen=True, eq=False)
class Recording:
    """One finished episode. Its length is the number of steps."""

    observations: Observations
    """[steps + 1, ...] for each key."""
    actions: Tensor
    """[steps, action], as commanded, before any action noise."""
    rewards: Tensor
    """[steps]."""
    intervened: Tensor
    """[steps], true where an operator's action replaced the policy's."""
    terminated: bool
    """False if the episode was truncated."""
    success: bool
    labels: Tensor | None = None
    """[steps, chunk_length, action], the chunk that an expert planned at each step."""
    pushes: Tensor | None = None
    """[steps, action], the noise that was added to each action."""

    def __len__(self) -> int:
        return len(self.actions)

    def get_target_chunks(self, chunk_length: int) -> Tensor:
        """Return the imitation targets [steps, chunk_length, action].

        These are the expert's `labels` if they are long enough, and otherwise the actions from
        each step onward, padded with the last action.
        """
        if self.labels is not None and self.labels.shape[1] >= chunk_length:
            return self.labels[:, :chunk_length]
        indices = compute_window_indices(torch.arange(len(self)), chunk_length, len(self) - 1)
        return self.actions[indices]

    def _format_shapes(self) -> dict[str, str]:
        tensors = {**self.observations, "action": self.actions}
        return {key: f"{tensor.dtype}{list(tensor.shape[1:])}" for key, tensor in tensors.items()}

    def check_same_shapes(self, other: Recording, message: str) -> None:
        """Raise `InputError` with `message` unless per-step shapes and dtypes match `other`."""
        if (actual := self._format_shapes()) != (expected := other._format_shapes()):
            raise InputError(f"{message}: {actual} against {expected}.")

    def to_bytes(self) -> bytes:
        """Serialize to safetensors."""
        fields = vars(self) | {"observations": None, "version": FORMAT_VERSION}
        fields |= {_OBSERVATION_PREFIX + key: value for key, value in self.observations.items()}
        return save({k: torch.as_tensor(v).clone() for k, v in fields.items() if v is not None})

    @classmethod
    def from_bytes(cls, content: bytes, source: str | Path) -> Recording:
        """Deserialize and validate `content`. `source` names it in the `InputError`."""
        try:
            fields = load(content)
            if (version := int(fields["version"])) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version}. Upgrade foresight-train")
            observations = {
                key.removeprefix(_OBSERVATION_PREFIX): fields[key]
                for key in sorted(fields)
                if key.startswith(_OBSERVATION_PREFIX)
            }
            actions, rewards = fields["actions"].float(), fields["rewards"].float()
            per_step = actions, rewards, fields["intervened"].bool()
            if len({*map(len, per_step), *(len(value) - 1 for value in observations.values())}) > 1:
                raise ValueError("its tensors differ in length")
            if not (observations and len(actions)) or [v.ndim for v in per_step] != [2, 1, 1]:
                raise ValueError("it is empty, or a tensor has the wrong number of dimensions")
            if not all(tensor.isfinite().all() for tensor in fields.values()):
                raise ValueError("it contains a value that is not finite")
            flags = bool(fields["terminated"]), bool(fields["success"])
        except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{source} is not a recorded episode: {error}.") from None
        return cls(observations, *per_step, *flags, fields.get("labels"), fields.get("pushes"))

    def save(self, directory: str | Path, name: str) -> None:
        """Write `directory/<name>.episode` durably."""
        with open_durable_file(Path(directory, f"{name}{RECORDING_SUFFIX}")) as file:
            file.write(self.to_bytes())


def list_recording_files(directory: Path) -> list[Path]:
    """Return the `.episode` files in `directory`, sorted by name."""
    return sorted(directory.glob(f"*{RECORDING_SUFFIX}"))


def read_recordings(path: str | Path) -> list[Recording]:
    """Read one `.episode` file, or all of those in a directory. Raise `InputError` if none."""
    path = Path(path)
    if not (files := [path] if path.is_file() else list_recording_files(path)):
        raise InputError(
            f"{path} holds no {RECORDING_SUFFIX} files. `foresight policy teleop` makes them."
        )
    return [Recording.from_bytes(file.read_bytes(), file) for file in files]
