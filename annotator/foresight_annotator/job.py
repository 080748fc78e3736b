"""The state that one server works on: a dataset, its annotation queue and its members."""

from pathlib import Path

from foresight_train.preferences.member_store import MemberStore
from foresight_train.preferences.queue import AnnotationQueue, QueueConfig
from foresight_train.preferences.store import RankingStore
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError


class AnnotationJob:
    """An existing rankings store, and the dataset directory `data` that contains its scenes."""

    def __init__(self, data: str | Path, rankings: str | Path, config: QueueConfig) -> None:
        self.store = RankingStore(rankings, create=False)
        self.queue = AnnotationQueue(self.store, config)
        self.members = MemberStore(self.store)
        self.scenes = {scene.id: scene for scene in SceneSet(data).scenes}
        self.frames = {frame.id: frame for s in self.scenes.values() for frame in s.history}
        self._dataset_name = Path(data).resolve().name
        for scene_id in self.store.count_tasks_by_scene():
            self.get_scene(scene_id)  # Fail at startup if a queued scene is missing.

    def get_scene(self, scene_id: str) -> Scene:
        """Return a queued scene, or raise InputError if the dataset does not contain it."""
        if scene_id not in self.scenes:
            raise InputError(
                f"The scene '{scene_id}' is queued but is not in the dataset {self._dataset_name}. "
                "Start the annotator with the --data that was passed to `foresight prefs propose`."
            )
        return self.scenes[scene_id]
