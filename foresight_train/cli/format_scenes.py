"""Terminal text for the results of `foresight data import` and `foresight data simulate`."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foresight_train.scenes.dataset import DatasetManifest
    from foresight_train.scenes.importing import ImportResult, LogSummary


def format_dataset_manifest(manifest: DatasetManifest) -> str:
    """Return a phrase such as "9 scenes (6 train, 1 validation, 2 test) over 12 frames"."""
    splits = ", ".join(f"{count} {split}" for split, count in manifest.scenes.items())
    return f"{sum(manifest.scenes.values())} scenes ({splits}) over {manifest.frames} frames"


def _format_frame_counts(logs: list[LogSummary]) -> str:
    drop_counts = sum((log.drop_counts for log in logs), Counter[str]())
    scene_count = sum(log.scene_count for log in logs)
    reasons = "".join(f"; {count} {reason}" for reason, count in drop_counts.most_common())
    return f"{scene_count + drop_counts.total()} frames, {scene_count} kept{reasons}"


def format_import_result(result: ImportResult) -> str:
    """Return the frame counts of each log and each rig, and the size of the dataset."""
    lines, logs_by_rig = [], defaultdict(list)
    origin = "inferred from the directory name" if result.is_rig_inferred else "as given"
    for log in result.log_summaries:
        lines.append("\n  ".join([f"{log.name}: {_format_frame_counts([log])}", *log.notes]))
        if rig := log.rig:
            details = ". ".join(filter(None, [origin, rig.warning]))
            logs_by_rig[f"Rig {rig.name} ({details})"].append(log)
        elif log.is_raw_log:
            logs_by_rig["No rig (calibration from the log)"].append(log)
    for title, logs in logs_by_rig.items():
        lines.append(f"{title}, {len(logs)} log(s): {_format_frame_counts(logs)}")
    if logs_by_rig:
        lines.append("The logs have no goals, so goals are scripted from each path's geometry.")
    return "\n".join([*lines, f"Wrote {format_dataset_manifest(result.manifest)}."])
