"""Terminal text for the results of the pipeline's stages and of its resource estimate."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foresight_train.pipeline.run import RankingsResult
    from foresight_train.pipeline.sizing import ResourceEstimate
    from foresight_train.pipeline.stages import CandidatesResult, SftResult


def format_sft_result(result: SftResult) -> str:
    """State the numbers of SFT steps and training scenes."""
    return f"SFT took {result.steps} steps over {result.scene_count} scenes."


def format_candidates_result(result: CandidatesResult) -> str:
    """State how many scenes were queued for ranking, and how they were selected."""
    text = f"Queued {result.train_count} training and {result.validation_count} validation scenes."
    if result.duplicate_count:
        text += f" {result.duplicate_count} of them were queued already."
    if result.pool_size is not None:
        text += f" Of {result.pool_size} training scenes, these have the most uncertain rewards."
    return text


def format_rankings_result(result: RankingsResult) -> str:
    """State how many scenes were queued, and how many were ranked by script."""
    if result.candidates is None:
        return "People have ranked, so no scripted rankings were made."
    candidates = format_candidates_result(result.candidates)
    return f"{candidates} Made {result.scripted_ranking_count} scripted rankings."


def format_resource_estimate(estimate: ResourceEstimate) -> Iterator[str]:
    """Yield lines with the model size, the maximum episode length and each stage's memory."""
    total, trainable = estimate.parameter_count / 1e6, estimate.trainable_parameter_count / 1e6
    yield f"{total:.1f}M weights, of which {trainable:.1f}M train."
    yield f"The longest episode has about {estimate.max_episode_tokens} tokens."
    yield "A rough estimate of each rank's tensors, in a gradient pass:"
    for name, memory in estimate.memory_by_stage.items():
        fraction = memory.vllm_memory_fraction
        suffix = "" if fraction is None else f", beside vLLM's {fraction:.0%} of the GPU"
        yield f"  {name}: {memory.byte_count / 1e9:.1f} GB for {memory.token_count} tokens{suffix}"
