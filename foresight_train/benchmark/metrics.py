"""How tables display the metrics of the offline and closed-loop benchmarks."""

from foresight_train.control import metrics as control_metrics
from foresight_train.reporting.results import TableStyle

TABLE_STYLE = TableStyle(
    titles={
        **control_metrics.TABLE_STYLE.titles,
        "hausdorff": "mean Hausdorff",
        "hausdorff_median": "median",
        "hausdorff_p90": "p90",
        "hausdorff_metres": "mean m",
        "hausdorff_metres_median": "median m",
        "hausdorff_metres_p90": "p90 m",
        "frechet": "Fréchet",
        "latency": "latency s",
    },
    rates=control_metrics.TABLE_STYLE.rates
    | {"invalid", "violations", "change", "precision", "recall", "helped", "harmed"}
    | {"failed", "planner", "critic", "refiner", "collisions", "arrived"},
    headline=("hausdorff", "hausdorff_median", "hausdorff_p90", "invalid"),
    bounded=control_metrics.TABLE_STYLE.bounded,
)
"""Includes the control metrics, so it can display any table of the package."""
