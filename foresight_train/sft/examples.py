"""A scene's SFT examples: the completions that carry loss in its prefix tree."""

from collections.abc import Sequence

import numpy as np

from foresight_train.geometry.paths import to_plan
from foresight_train.loop.parsing import format_critique
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.tree.tokens import TokenizedCompletion
from foresight_train.models.vlm import Vlm
from foresight_train.oracle.critique_examples import CritiqueExample
from foresight_train.scenes.scene import Scene


def build_role_examples(
    vlm: Vlm, scene: Scene, critique_examples: Sequence[CritiqueExample]
) -> list[TokenizedCompletion]:
    """Return the expert's plan, then each critique and, if it rejects, its refinement.

    The critiqued plans are context only and carry no loss.
    """
    root = RolloutNode.from_scene(vlm, scene)
    targets = [root.add_plan(scene.trajectory)]
    for example in critique_examples:
        plan = to_plan(example.trajectory)
        refinement = to_plan(example.refinement) if example.refinement else scene.trajectory
        targets.append(root.add_plan(plan).add_text(format_critique(example.critique)))
        # An annotator may reject the expert's plan, which then cannot be its own refinement.
        if targets[-1].episode.next_role == "refine" and not np.array_equal(plan, refinement):
            targets.append(targets[-1].add_plan(refinement))
    return [node.tokens for node in targets]
