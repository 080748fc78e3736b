"""On-policy SFT examples, which train the critic on the errors that the planner really makes."""

from collections.abc import Sequence

from numpy.random import SeedSequence

from foresight_train.loop.parsing import format_critique
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import RolloutNode, make_branching, sample_rollout_trees
from foresight_train.models.tree.tokens import TokenizedCompletion
from foresight_train.models.vlm import Vlm
from foresight_train.oracle.scripted_critic import generate_scripted_critique
from foresight_train.scenes.scene import Scene


def _build_targets(root: RolloutNode, scene: Scene, tolerance: float) -> list[TokenizedCompletion]:
    """Return the expert's plan, then each sampled plan's critique and any expert refinement."""
    sampled_nodes = list(root.children)
    targets = [root.add_plan(scene.trajectory)]
    for node in sampled_nodes:
        if node.turn.plan is not None:
            critique = generate_scripted_critique(scene, node.turn.plan, tolerance)
            targets.append(node.add_text(format_critique(critique)))
            if not critique.accept:
                targets.append(targets[-1].add_plan(scene.trajectory))
    return [node.tokens for node in targets]


def generate_on_policy_examples(
    vlm: Vlm, batch: Sequence[tuple[Scene, SeedSequence]], num_plans: int, tolerance: float
) -> list[list[TokenizedCompletion]]:
    """Sample `num_plans` plans per scene, label them by script, and return each scene's targets.

    Verdicts are not balanced, so the critic learns the planner's true acceptance rate.

    Args:
        tolerance: The largest plan error that is accepted, in normalized image coordinates.
    """
    roots = [RolloutNode.from_scene(vlm, scene) for scene, _ in batch]
    branching = make_branching(num_plans, max_turns=1)
    sample_rollout_trees(vlm, roots, Sampling(), branching, [seed for _, seed in batch])
    return [_build_targets(r, scene, tolerance) for r, (scene, _) in zip(roots, batch, strict=True)]
