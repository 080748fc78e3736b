"""The stage summaries that a run copies into the notes of its report."""

from foresight_train.grpo.job import GrpoResult
from foresight_train.pipeline.stage_cache import ResultFormatters
from foresight_train.pipeline.stages import RewardReportResult, RewardResult
from foresight_train.utils.config import describe_label_sources


def format_reward_result(result: RewardResult) -> str:
    """State how many rankings trained the reward model, and their label sources."""
    sources = result.label_sources
    reason = "" if "person" in sources else ", because no person has ranked yet"
    counts = f"{len(sources)} of {result.stored_ranking_count} rankings"
    return f"The reward model learned from {counts}, {describe_label_sources(sources)}{reason}."


def format_reward_report_result(result: RewardReportResult) -> str:
    """State the reward model's pair accuracy on the validation scenes."""
    if result.results is None:
        return "The data has no validation scenes, so the reward model is untested."
    scores = (f"{r.name} {r.metrics['accuracy'].mean:.2f} (n={r.n})" for r in result.results.rows)
    report = f"{result.output_directory.name}/report.html"
    return f"Pair accuracy on validation scenes, in {report}: {', '.join(scores)}."


def format_grpo_result(result: GrpoResult) -> str:
    """State which step's weights the GRPO checkpoint holds."""
    if result.best_step is None:
        return f"GRPO took {result.steps} steps, with no validation."
    note = f"GRPO kept step {result.best_step} of {result.steps}, the best on validation scenes."
    return note if result.best_step else f"{note} It did not improve on SFT, and so equals it."


NOTE_FORMATTERS: ResultFormatters = {
    RewardResult: format_reward_result,
    RewardReportResult: format_reward_report_result,
    GrpoResult: format_grpo_result,
}
