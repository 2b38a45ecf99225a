"""Parks the rows of a table that has been failing for long, so that its writers do not run into 503s."""

from msgspec import Struct, structs

from sidecar.plugin import BackoffOpen, Duration, Host, Park, Table, UserError, codes, hookimpl


class TableOverrides(Struct, frozen=True):
    """What is left out is taken from the plugin's own settings."""

    enabled: bool | None = None
    after: Duration | None = None
    read_only_after: Duration | None = None
    return_when_healed: bool | None = None


class Settings(Struct, frozen=True):
    enabled: bool = True
    after: Duration = Duration(15 * 60)
    read_only_after: Duration = Duration(3600)
    return_when_healed: bool = True
    tables: dict[str, TableOverrides] = {}

    def __post_init__(self) -> None:
        for name in self.tables:
            try:
                Table.parse(name, "")
            except UserError as error:
                raise ValueError(f"tables: {error}") from None

    def for_table(self, table: str, database: str) -> "Settings":
        """A name without a database means a table of `database`."""
        for name, own in self.tables.items():
            if str(Table.parse(name, database)) == table:
                given = {key: value for key, value in structs.asdict(own).items() if value is not None}
                return structs.replace(self, tables={}, **given)
        return self


def decide(event: BackoffOpen, settings: Settings) -> Park | None:
    if event.scope != "table" or not event.dead_letters_enabled or not settings.enabled:
        return None
    # A replica answers so while it has lost Keeper. `table_readonly = 1` has another code.
    read_only = event.code == codes.TABLE_IS_READ_ONLY
    if read_only and event.other_tables:
        return None  # Keeper is out: the server's fault, though each table reports it as its own
    if event.open_for <= (settings.read_only_after if read_only else settings.after):
        return None
    return Park(return_when_healed=settings.return_when_healed)


class Plugin:
    Settings = Settings

    @hookimpl
    async def setup(self, host: Host) -> None:
        self._host = host

    @hookimpl
    async def on_backoff_open(self, event: BackoffOpen) -> Park | None:
        database = self._host.clickhouse(event.tenant).database
        return decide(event, self._host.settings.for_table(event.table, database))
