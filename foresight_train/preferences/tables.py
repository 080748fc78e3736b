"""The schema of the rankings store. Every change requires an Alembic migration."""

from typing import Any

import sqlalchemy as sa

# SQLite can only migrate named constraints.
METADATA = sa.MetaData(
    naming_convention={"pk": "pk_%(table_name)s", "fk": "fk_%(table_name)s_%(column_0_name)s"}
)


def _make_column(name: str, *args: Any, **options: Any) -> sa.Column[Any]:
    """Return a NOT NULL column."""
    return sa.Column(name, *args, nullable=False, **options)


CANDIDATES = sa.Table(
    "candidates",
    METADATA,
    _make_column("id", sa.String, primary_key=True),
    _make_column("scene_id", sa.String),
    _make_column("trajectory", sa.JSON),
    _make_column("source", sa.String),
)

TASKS = sa.Table(
    "tasks",
    METADATA,
    _make_column("id", sa.String, primary_key=True),
    _make_column("scene_id", sa.String),
    _make_column("candidate_ids", sa.JSON),
    _make_column("position", sa.Integer, doc="Queue order; the lowest is assigned first."),
    _make_column("lot", sa.Double, doc="Uniform in [0, 1); samples a fractional overlap."),
    # The annotator count and gold flag are denormalized, so finding a task is one index lookup.
    _make_column("answers", sa.Integer, default=0),
    _make_column("gold", sa.Boolean, default=False),
    sa.Index("ix_tasks_position", "gold", "answers", "position"),
    sa.Index("ix_tasks_lot", "gold", "answers", "lot"),
)

RANKINGS = sa.Table(
    "rankings",
    METADATA,
    _make_column("id", sa.String, primary_key=True),
    _make_column("task_id", sa.String),
    _make_column("scene_id", sa.String),
    _make_column("candidate_ids", sa.JSON),
    _make_column("places", sa.JSON),
    _make_column("ranker", sa.String),
    _make_column("author", sa.String),
    _make_column("none_acceptable", sa.Boolean),
    _make_column("critiques", sa.JSON),
    sa.Column("skipped", sa.String),
    _make_column("gold", sa.Boolean),
    _make_column("withdrawn", sa.Boolean),
    sa.Column("seconds", sa.Double),
    _make_column("created_at", sa.DateTime(timezone=True)),
    sa.Index("ix_rankings_task", "task_id", "ranker", "withdrawn", "author"),
    sa.Index("ix_rankings_ranker", "ranker", "withdrawn", "author", "created_at"),
)

LEASES = sa.Table(
    "leases",
    METADATA,
    _make_column("ranker", sa.String, primary_key=True),
    _make_column("task_id", sa.String, sa.ForeignKey("tasks.id")),
    _make_column("expires", sa.Double, doc="Unix time in seconds."),
    sa.Index("ix_leases_task", "task_id"),
)

MEMBERS = sa.Table(
    "members",
    METADATA,
    _make_column("name", sa.String, primary_key=True),
    _make_column("role", sa.String),
)

KEYS = sa.Table(
    "keys",
    METADATA,
    _make_column("hash", sa.String, primary_key=True),
    _make_column("member", sa.String, sa.ForeignKey("members.name")),
    _make_column("is_link", sa.Boolean, doc="True for a link key, false for a session key."),
)
