"""Room for a row about each of millions of files."""

import sqlite3


def scratch_table(columns: str) -> sqlite3.Connection:
    """The table `t`. Beyond 2 MB it goes to a temporary file, which has no name and so cannot be left behind."""
    connection = sqlite3.connect("", check_same_thread=False)
    connection.executescript(f"PRAGMA journal_mode = OFF; CREATE TABLE t ({columns})")
    return connection
