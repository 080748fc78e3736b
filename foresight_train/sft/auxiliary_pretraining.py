"""Auxiliary pretraining on short questions about a scene, for a randomly initialized model.

In a full plan, the first waypoint reveals the route to the other nine, so the image gets little
gradient. Here each answer can be predicted only from the image.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from foresight_train.loop.parsing import format_point
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode
from foresight_train.models.vlm import Vlm
from foresight_train.scenes.scene import Scene
from foresight_train.sft.trainer import run_supervised_training
from foresight_train.training.checkpointing import CheckpointManager
from foresight_train.training.config import TrainingConfig, iter_shuffled_batches
from foresight_train.training.metrics import MetricsLogger

_WAYPOINT_QUESTIONS = {"Start": 0, "Early": 3, "Late": 6, "End": 9}


def build_auxiliary_qa_pairs(scene: Scene, decimals: int) -> list[tuple[str, str]]:
    """Return (question, answer) pairs: four expert waypoints, then `scene.metadata["facts"]`."""
    waypoint_pairs = [
        (q, format_point(scene.trajectory[i], decimals)) for q, i in _WAYPOINT_QUESTIONS.items()
    ]
    return [*waypoint_pairs, *scene.metadata.get("facts", ())]


def build_auxiliary_examples(vlm: Vlm, scene: Scene) -> list[TokenizedCompletion]:
    """Tokenize each question and answer as a completion of the planning prompt.

    Only the answer's tokens carry loss. Neither part has an end-of-turn token.
    """
    prompt = RolloutNode.from_scene(vlm, scene).prompt
    encode, examples = vlm.chat_encoder.encode_completion, []
    for question, answer in build_auxiliary_qa_pairs(scene, vlm.format.decimals):
        question_node = TokenNode(encode(question, prompt).node.token_ids[:-1], prompt)
        node = TokenNode(encode(answer, question_node).node.token_ids[:-1], question_node)
        examples.append(TokenizedCompletion(node, list(range(len(node.token_ids)))))
    return examples


def run_auxiliary_pretraining(
    vlm: Vlm,
    scenes: Sequence[Scene],
    config: TrainingConfig,
    metrics_logger: MetricsLogger,
    seed: int = 0,
    checkpoint_manager: CheckpointManager | None = None,
) -> None:
    """Train `vlm` in place on the auxiliary questions of `scenes`."""
    batches = (
        [partial(build_auxiliary_examples, vlm, scene) for scene in batch]
        for batch in iter_shuffled_batches(scenes, config, np.random.default_rng(seed))
    )
    run_supervised_training(vlm, batches, config, metrics_logger, checkpoint_manager)
