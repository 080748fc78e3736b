"""What `foresight data goals` and `foresight data critique` print."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foresight_train.oracle.critique_examples import CritiquesResult
    from foresight_train.oracle.goals import GoalsResult
    from foresight_train.oracle.labeling import LabelingResult


def _format_labeling(result: LabelingResult) -> str:
    return f"Sent {result.request_count} new request(s). Discarded: {result.describe_discards()}."


def format_goals_result(result: GoalsResult) -> str:
    changed_count, unchanged_count = result.changed_count, result.unchanged_count
    text = f"{changed_count} scenes have new goals, and {unchanged_count} keep theirs."
    if not result.labeling:
        return text
    return f"{text} The new ones are model-labelled. {_format_labeling(result.labeling)}"


def format_critiques_result(result: CritiquesResult) -> str:
    accepts, rejects, labeling = result
    source = "model-labelled" if labeling else "scripted"
    text = f"{accepts + rejects} {source} critiques: {accepts} accept, {rejects} reject."
    return f"{text} {_format_labeling(labeling)}" if labeling else text
