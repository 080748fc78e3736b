"""Alembic's entry point. `Database` passes its open connection in `config.attributes`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
