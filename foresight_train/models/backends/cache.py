"""Completions by key in a SQLite file. Each write is committed, so a killed run keeps it."""

import sqlite3
import threading
from collections.abc import Mapping
from pathlib import Path

from foresight_train.utils.errors import InputError


class CompletionCache:
    """A string-to-string store that several threads can write."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            self._db.execute("create table if not exists answers (key text primary key, text text)")
        except sqlite3.Error as error:
            raise InputError(f"Cannot use {path} as the completion cache: {error}") from None

    def get(self, key: str) -> str | None:
        row = self._db.execute("select text from answers where key = ?", (key,)).fetchone()
        return row[0] if row else None

    def update(self, values: Mapping[str, str]) -> None:
        with self._lock, self._db:
            self._db.executemany("insert or replace into answers values (?, ?)", values.items())

    def close(self) -> None:
        self._db.close()
