"""How the metrics of policy evaluations are displayed in result tables."""

from foresight_train.reporting.results import TableStyle

TABLE_STYLE = TableStyle(
    titles={"*_success": "*"},
    rates=frozenset({"success", "yield", "recovery", "intervened", "*_change", "*_success"}),
    bounded=frozenset({"*success"}),
)
