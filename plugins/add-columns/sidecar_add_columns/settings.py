"""`[plugins.add-columns]`."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from sidecar.plugin import Table, UserError


class Settings(Struct, frozen=True):
    tables: tuple[str, ...] = ()
    """`name`, in each tenant's own database, or `db.name`."""
    pattern: str = "[A-Za-z][A-Za-z0-9_]{0,62}"
    max_columns: Annotated[int, Meta(ge=1)] = 20
    infer_types: bool = True
    cluster: str = ""
    dry_run: bool = False

    def __post_init__(self) -> None:
        if not self.tables:
            raise ValueError('tables must list the tables that it may alter, as in tables = ["db.events"]')
        try:
            re.compile(self.pattern)
            for name in self.tables:
                Table.parse(name, "")
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from None
        except UserError as error:
            raise ValueError(f"tables: {error}") from None
