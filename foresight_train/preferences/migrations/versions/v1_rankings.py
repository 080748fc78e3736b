"""The initial schema: candidates, tasks, rankings, leases, members and keys."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def _create_table(name: str, /, *optional: sa.schema.SchemaItem, **required: Any) -> None:
    """Create a table whose primary key is the first of the `required` (NOT NULL) columns."""
    columns = [sa.Column(column, type_, nullable=False) for column, type_ in required.items()]
    key = sa.PrimaryKeyConstraint(columns[0].name, name=f"pk_{name}")
    op.create_table(name, *columns, *optional, key)


def upgrade() -> None:
    """Create the tables and their indexes."""
    text = sa.String
    _create_table("candidates", id=text, scene_id=text, trajectory=sa.JSON, source=text)
    _create_table(
        "tasks",
        id=text,
        scene_id=text,
        candidate_ids=sa.JSON,
        position=sa.Integer,
        lot=sa.Double,
        answers=sa.Integer,
        gold=sa.Boolean,
    )
    _create_table(
        "rankings",
        sa.Column("skipped", text),
        sa.Column("seconds", sa.Double),
        id=text,
        task_id=text,
        scene_id=text,
        candidate_ids=sa.JSON,
        places=sa.JSON,
        ranker=text,
        author=text,
        none_acceptable=sa.Boolean,
        critiques=sa.JSON,
        gold=sa.Boolean,
        withdrawn=sa.Boolean,
        created_at=sa.DateTime(timezone=True),
    )
    task_key = sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="fk_leases_task_id")
    _create_table("leases", task_key, ranker=text, task_id=text, expires=sa.Double)
    _create_table("members", name=text, role=text)
    member_key = sa.ForeignKeyConstraint(["member"], ["members.name"], name="fk_keys_member")
    _create_table("keys", member_key, hash=text, member=text, is_link=sa.Boolean)

    op.create_index("ix_tasks_position", "tasks", ["gold", "answers", "position"])
    op.create_index("ix_tasks_lot", "tasks", ["gold", "answers", "lot"])
    op.create_index("ix_rankings_task", "rankings", ["task_id", "ranker", "withdrawn", "author"])
    op.create_index(
        "ix_rankings_ranker", "rankings", ["ranker", "withdrawn", "author", "created_at"]
    )
    op.create_index("ix_leases_task", "leases", ["task_id"])
