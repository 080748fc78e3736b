"""Export of (chosen, rejected) plans in the conversational format that preference trainers read."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from foresight_train.geometry.paths import to_plan
from foresight_train.loop.episode import Episode
from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import Message
from foresight_train.loop.parsing import format_plan
from foresight_train.preferences.records import Candidate, Ranking
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write, check_output_path_is_empty


def _to_chat_message(message: Message) -> dict[str, Any]:
    images = [{"type": "image"}] * len(message.images)
    return {"role": message.role, "content": [*images, {"type": "text", "text": message.text}]}


def write_preference_pairs(
    rankings: Sequence[Ranking],
    scenes: Sequence[Scene],
    episode_format: EpisodeFormat,
    output_directory: str | Path,
) -> int:
    """Write a preference dataset in the Hugging Face `imagefolder` layout; return the pair count.

    Args:
        rankings: Each untied pair of candidates in a ranking becomes one row.
        scenes: The scenes that `rankings` refer to.
        episode_format: Determines the prompts, image size and coordinate precision.
        output_directory: A new or empty directory. It gets one subdirectory per split, with
            the images and metadata.jsonl.

    Raises:
        InputError: If a ranked scene is not in `scenes`, or there are no pairs.
    """

    def to_completion(candidate: Candidate) -> list[dict[str, Any]]:
        text = format_plan(to_plan(candidate.trajectory), episode_format.decimals)
        return [_to_chat_message(Message("assistant", text))]

    check_output_path_is_empty(Path(output_directory))
    scenes_by_id = {scene.id: scene for scene in scenes}
    lines_by_directory: dict[Path, list[str]] = defaultdict(list)
    with atomic_write(Path(output_directory)) as temporary_path:
        for ranking in rankings:
            if not (pairs := list(ranking.iter_preference_pairs())):
                continue
            if (scene := scenes_by_id.get(ranking.scene_id)) is None:
                raise InputError(f"The ranked scene '{ranking.scene_id}' is not in the dataset.")
            directory = temporary_path / scene.split
            directory.mkdir(parents=True, exist_ok=True)
            prompt = Episode.from_scene(scene, episode_format, 0).build_next_messages()
            images = [image for message in prompt for image in message.images]
            file_names = [f"{image.frame.id}.png" for image in images]
            for name, image in zip(file_names, images, strict=True):
                if not (directory / name).exists():
                    Image.fromarray(image.render_pixels()).save(directory / name, compress_level=1)
            row: dict[str, Any] = {"id": scene.id, "ranker": ranking.ranker}
            row |= {"author": ranking.author, "file_names": file_names}
            row["prompt"] = list(map(_to_chat_message, prompt))
            for pair in pairs:
                row["chosen"], row["rejected"] = map(to_completion, pair)
                lines_by_directory[directory].append(json.dumps(row) + "\n")
        if not lines_by_directory:
            raise InputError("No ranking prefers one plan to another, so there are no pairs.")
        for directory, lines in lines_by_directory.items():
            (directory / "metadata.jsonl").write_text("".join(lines), encoding="utf-8")
    return sum(map(len, lines_by_directory.values()))
