"""Annotator accounts and their access keys. Only the SHA-256 hash of a key is stored."""

import hashlib
import secrets
from typing import Literal

import sqlalchemy as sa

from foresight_train.preferences.database import Database
from foresight_train.preferences.records import BoundedName
from foresight_train.preferences.tables import KEYS, LEASES, MEMBERS
from foresight_train.utils.config import Config
from foresight_train.utils.errors import InputError

MemberRole = Literal["annotator", "admin"]

_MEMBER_BY_KEY = MEMBERS.select().join(KEYS).where(KEYS.c.hash == sa.bindparam("hash"))


class Member(Config):
    """An account in the annotation app."""

    name: BoundedName
    """The unique account name, stored as `ranker` in the member's rankings."""
    role: MemberRole = "annotator"
    """An admin can also manage members, set gold rankings and read statistics."""


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _create_key(connection: sa.Connection, name: str, is_link: bool) -> str:
    key = secrets.token_urlsafe(24)
    connection.execute(KEYS.insert(), {"hash": _hash_key(key), "member": name, "is_link": is_link})
    return key


class MemberStore:
    """Members, their invitation link keys and their browser session keys."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def invite_member(self, member: Member, keep_sessions: bool = False) -> str:
        """Create or update `member` and return a new link key.

        The member's previous keys are invalidated, except session keys if `keep_sessions` is set.
        """
        with self._database.begin_write_transaction() as connection:
            delete = KEYS.delete().where(KEYS.c.member == member.name)
            connection.execute(delete.where(KEYS.c.is_link) if keep_sessions else delete)
            update = MEMBERS.update().where(MEMBERS.c.name == member.name).values(role=member.role)
            if not connection.execute(update).rowcount:
                connection.execute(MEMBERS.insert(), member.model_dump())
            return _create_key(connection, member.name, is_link=True)

    def revoke_member(self, name: str) -> None:
        """Delete the member `name` with their keys and lease. Their rankings are retained."""
        with self._database.begin_write_transaction() as connection:
            connection.execute(KEYS.delete().where(KEYS.c.member == name))
            connection.execute(LEASES.delete().where(LEASES.c.ranker == name))
            if not connection.execute(MEMBERS.delete().where(MEMBERS.c.name == name)).rowcount:
                raise InputError(f"No member is named '{name}'.")

    def create_session_key(self, link_key: str) -> str | None:
        """Return a new browser session key, or None if `link_key` is invalid."""
        if self.authenticate_key(link_key) is None:  # An invalid key must not take the write lock.
            return None
        with self._database.begin_write_transaction() as connection:
            row = connection.execute(_MEMBER_BY_KEY, {"hash": _hash_key(link_key)}).first()
            return None if row is None else _create_key(connection, row.name, is_link=False)

    def authenticate_key(self, key: str) -> Member | None:
        """Return the member that a link or session `key` belongs to, or None."""
        with self._database.begin_read_transaction() as connection:
            row = connection.execute(_MEMBER_BY_KEY, {"hash": _hash_key(key)}).first()
        return None if row is None else Member(name=row.name, role=row.role)

    def list_members(self) -> list[Member]:
        """Return all members, sorted by name."""
        with self._database.begin_read_transaction() as connection:
            rows = connection.execute(MEMBERS.select().order_by(MEMBERS.c.name))
            return [Member(name=row.name, role=row.role) for row in rows]
