"""Every setting, with its type and default. docs/settings.md says what each does."""

import ipaddress
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from sidecar.model import LaneKey, Table
from sidecar.settings.origins import origin_pattern
from sidecar.settings.patterns import best_match
from sidecar.units import Duration, Secret, Size

DEFAULT_TENANT = "default"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}")
KiB, MiB, GiB = 2**10, 2**20, 2**30

Positive = Annotated[int, Meta(gt=0)]
InsertSettings = dict[str, str | int | float | bool]
JwtAlgorithm = Literal[
    "HS256", "HS384", "HS512", "RS256", "RS384", "RS512", "PS256", "PS384", "PS512",
    "ES256", "ES384", "ES512", "EdDSA",
]  # fmt: skip

PINNED = {
    "async_insert": "0",
    "distributed_foreground_insert": "1",
    "insert_deduplicate": "1",
    # One block, so that an insert is all or nothing against a bad row and one token covers it.
    "max_insert_block_size": "1000000000",
    "min_insert_block_size_rows": "1000000000",
    "min_insert_block_size_bytes": "1000000000000",
    # ClickHouse would drop rows, good ones too, and answer OK.
    "input_format_allow_errors_num": "0",
    "input_format_allow_errors_ratio": "0",
    # A view would lose the whole batch for one row that it refuses.
    "materialized_views_ignore_errors": "0",
}
"""What the promises rest on: sent with every insert, and not open to settings or clients."""


class Address:
    """`host:port`, to listen on."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port

    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(r"(?:\[(.+)\]|([^:/]+)):(\d{1,5})", str(value))
        if not match or int(match[3]) > 65535:
            raise ValueError(f'{value!r} is not an address: write it like "127.0.0.1:8124" or "[::1]:8124"')
        return cls(match[1] or match[2], int(match[3]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def answers(self, url: str) -> bool:
        """Whether a request for `url` would come here, as far as that shows without asking DNS."""
        parts, local = urlsplit(url), ("localhost", "127.0.0.1")
        hosts = (self.host, *local) if self.host in (*local, "0.0.0.0") else (self.host,)
        return parts.port == self.port and parts.hostname in hosts

    def url(self, *, tls: bool) -> str:
        return f"https://{self}" if tls else f"http://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))


def _at_least(section: Struct, **least: Size | Duration) -> None:
    for name, bound in least.items():
        if getattr(section, name) < bound:
            raise ValueError(f"{name} must be at least {bound}")


def _check_key_pair(cert_file: str, key_file: str) -> None:
    if bool(cert_file) != bool(key_file):
        raise ValueError("cert_file and key_file go together: give both, even if they are the same file")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _check_insert_settings(settings: InsertSettings) -> None:
    for name in settings:
        if name in PINNED or name == "insert_deduplication_token":
            raise ValueError(f"settings.{name} is set by the sidecar, whose promises rest on it: remove it")
        if name in ("query", "user", "password", "database") or not name.isidentifier():
            raise ValueError(f"settings.{name} is not a ClickHouse setting: remove it")


class ServerSettings(Struct, frozen=True):
    listen: Address = Address("127.0.0.1", 8124)
    ops_listen: Address = Address("127.0.0.1", 9124)
    ops_token: Secret = Secret()
    cert_file: str = ""
    key_file: str = ""
    ops_tls: bool = False
    data_dir: str = "sidecar-data"
    name: str = ""
    role: Literal["all", "ingest", "deliver"] = "all"
    workers: Positive = 1
    max_body: Size = Size(64 * MiB)
    intake_memory: Size = Size(128 * MiB)
    delivery_memory: Size = Size(96 * MiB)
    max_connections: Positive = 4096
    body_timeout: Duration = Duration(60)
    wait_timeout: Duration = Duration(30)
    flush_before_reads: bool = True
    drain_timeout: Duration = Duration(20)

    def __post_init__(self) -> None:
        _at_least(self, max_body=Size(KiB), intake_memory=Size(MiB), delivery_memory=Size(8 * MiB))
        _check_key_pair(self.cert_file, self.key_file)
        if self.ops_tls and not self.cert_file:
            raise ValueError("ops_tls needs a certificate: set cert_file and key_file")
        if self.max_body > 512 * MiB:
            raise ValueError(
                "max_body must be at most 512MiB: send large files in pieces with `sidecar send`"
            )
        if self.intake_memory < 2 * self.max_body:
            raise ValueError(
                f"intake_memory must be at least twice max_body: raise it to {Size(2 * self.max_body)}"
            )


class LogSettings(Struct, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "text"] = "auto"


class Login(Struct, frozen=True):
    user: str
    password: Secret = Secret()
    wait: bool = False


class ClickHouseSettings(Struct, frozen=True):
    url: str | tuple[str, ...] = ""
    user: str = "default"
    password: Secret = Secret()
    database: Annotated[str, Meta(min_length=1)] = "default"
    timeout: Duration = Duration(60)
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    name: str = ""
    moved_from: str = ""
    logins: tuple[Login, ...] = ()
    settings: InsertSettings = {}
    sleeps: bool | None = None

    def __post_init__(self) -> None:
        _at_least(self, timeout=Duration(0.1))
        _check_insert_settings(self.settings)
        _check_key_pair(self.cert_file, self.key_file)
        for url in self.urls:
            if "@" in url or "?" in url:  # first, since the parser's own errors quote what they cannot read
                raise ValueError(
                    "url must hold no login or parameters: use user, password, database and settings"
                )
            if not _is_http(url):
                raise ValueError('url must be ClickHouse\'s HTTP interface, such as "http://localhost:8123"')

    @property
    def urls(self) -> tuple[str, ...]:
        return tuple(
            url.rstrip("/") for url in ((self.url,) if isinstance(self.url, str) else self.url) if url
        )

    @property
    def tls_files(self) -> dict[str, Path]:
        """Those that are set, by their settings' names."""
        names = ("ca_file", "cert_file", "key_file")
        return {name: Path(getattr(self, name)) for name in names if getattr(self, name)}

    @property
    def may_sleep(self) -> bool:
        """Whether it is left alone while idle. Even `/ping` wakes a service of ClickHouse Cloud."""
        in_cloud = any((urlsplit(url).hostname or "").endswith(".clickhouse.cloud") for url in self.urls)
        return in_cloud if self.sleeps is None else self.sleeps


class NatsSettings(Struct, frozen=True):
    url: str | tuple[str, ...] = ""
    namespace: str = ""
    replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    user: str = ""
    password: Secret = Secret()
    token: Secret = Secret()
    creds_file: str = ""
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    binary: str = ""

    def __post_init__(self) -> None:
        if self.urls and not self.namespace:
            raise ValueError(
                "namespace is required with url: sidecars that share a namespace share their lanes"
            )
        if self.namespace and not NAME.fullmatch(self.namespace):
            raise ValueError("namespace may hold letters, digits, - and _, at most 48")
        if self.replicas > 1 and not self.urls:
            raise ValueError("replicas above 1 needs a NATS cluster: set url, or remove replicas")
        for url in self.urls:
            if urlsplit(url).scheme not in ("nats", "tls"):
                raise ValueError('url must look like "nats://localhost:4222" or "tls://localhost:4222"')
            if "@" in url:
                raise ValueError("url must hold no login: use user and password, token or creds_file")

    @property
    def urls(self) -> tuple[str, ...]:
        listed = self.url.split(",") if isinstance(self.url, str) else self.url
        return tuple(url.strip() for url in listed if url.strip())


class QueueSettings(Struct, frozen=True):
    max_bytes: Size = Size(10 * GiB)
    max_tables: Positive = 1000
    idempotency_window: Duration = Duration(120)
    retire_after: Duration = Duration(86400)

    def __post_init__(self) -> None:
        _at_least(self, max_bytes=Size(KiB), idempotency_window=Duration(30))


class TableDeadLetterSettings(Struct, frozen=True):
    enabled: bool = True
    when_full: Literal["hold", "drop_oldest"] = "hold"
    keep_refused: bool = False


class DeadLetterSettings(TableDeadLetterSettings, frozen=True):
    max_bytes: Size = Size(GiB)
    statement_grace: Duration = Duration(300)

    def __post_init__(self) -> None:
        _at_least(self, max_bytes=Size(KiB))


class BatchSettings(Struct, frozen=True):
    max_wait: Duration = Duration(1)
    max_rows: Positive = 500_000
    max_bytes: Size = Size(32 * MiB)
    stalled_after: Duration = Duration(120)

    def __post_init__(self) -> None:
        _at_least(self, max_bytes=Size(1))


class BackoffSettings(Struct, frozen=True):
    initial: Duration = Duration(1)
    max: Duration = Duration(30)

    def __post_init__(self) -> None:
        _at_least(self, initial=Duration(0.001), max=Duration(0.001))


class DedupeSettings(Struct, frozen=True):
    key: str = ""
    body: bool | None = None
    window: Duration = Duration(3600)
    max_ids: Positive = 500_000

    def __post_init__(self) -> None:
        if (self.key and self.body) or (not self.key and self.body is None):
            raise ValueError('needs one of key = "a column" and body = true or false, and not both')
        if self.window <= 0:
            raise ValueError("window must be longer than 0, or no row is a repeat")

    def __bool__(self) -> bool:
        """False for `{ body = false }`, which only turns something off."""
        return bool(self.key or self.body)


def drops_retries(dedupe: DedupeSettings | None) -> bool:
    """Whether an insert on `/` that ClickHouse would drop as a repeat is dropped."""
    return dedupe is None or dedupe.body is not False


class TableSettings(Struct, frozen=True):
    """A table's own settings, with what it leaves out filled in from its tenant."""

    batch: BatchSettings = BatchSettings()
    dead_letters: TableDeadLetterSettings = TableDeadLetterSettings()
    settings: InsertSettings = {}
    buffer: bool = True
    check_views: bool = True
    keep_order: bool | None = None
    default_time: Literal["accepted", "delivered"] = "accepted"
    when_in_doubt: Literal["dead_letter", "resend"] = "dead_letter"
    wait: bool = False
    ignore_unknown: bool = False
    plugins: tuple[str, ...] = ()
    dedupe: DedupeSettings | None = None

    def __post_init__(self) -> None:
        _check_insert_settings(self.settings)
        if self.plugins and not self.buffer:
            raise ValueError("with buffer = false, inserts would bypass the table's plugins: remove one")
        if self.dedupe and not self.buffer:
            raise ValueError("with buffer = false, inserts would bypass dedupe: remove one")
        if len(set(self.plugins)) < len(self.plugins):
            raise ValueError("plugins names one twice, so it would change each row twice: name it once")

    def keeps_order(self, is_order_sensitive: bool) -> bool:
        """Unless `keep_order` is set, the table's engines decide."""
        return is_order_sensitive if self.keep_order is None else self.keep_order

    @property
    def dedupe_key(self) -> str:
        """The column by which repeated rows are dropped, if any."""
        return self.dedupe.key if self.dedupe else ""


class JwtSettings(Struct, frozen=True):
    secret: Secret = Secret()
    public_key: Secret = Secret()
    """It is no secret. The type lets it be given as `public_key_file`."""
    jwks_url: str = ""
    algorithm: JwtAlgorithm | None = None
    issuer: str = ""
    audience: str = ""
    claims: dict[str, str] = {}
    tables: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.secret, self.public_key, self.jwks_url))) != 1:
            raise ValueError("needs exactly one of secret, public_key and jwks_url")
        if not self.jwks_url:
            # Imported here, so that the commands start without loading the cryptography.
            from sidecar.settings.jwt_keys import configured_key

            configured_key(self.secret, self.public_key, self.algorithm)
        elif not _is_http(self.jwks_url):
            raise ValueError('jwks_url must look like "https://login.example.com/.well-known/jwks.json"')
        elif self.algorithm:
            raise ValueError("the keys at jwks_url name their own algorithms: remove algorithm")

    def overlaps(self, other: "JwtSettings") -> bool:
        """Whether the tokens that are meant for one tenant would be taken for the other's."""
        keys = (self.secret, self.public_key, self.jwks_url)
        issuers_differ = self.issuer and other.issuer and self.issuer != other.issuer
        has_same_keys = keys == (other.secret, other.public_key, other.jwks_url)
        return has_same_keys and self.audience == other.audience and not issuers_differ


class TenantSettings(Struct, frozen=True):
    """A tenant's settings, with what it leaves out filled in from the top level."""

    clickhouse: ClickHouseSettings
    queue: QueueSettings = QueueSettings()
    dead_letters: DeadLetterSettings = DeadLetterSettings()
    tables: dict[str, TableSettings] = {}
    keys: tuple[Secret, ...] = ()
    jwt: JwtSettings | None = None
    origins: tuple[str, ...] = ()
    allow_anonymous: bool = False
    allow_tables: tuple[str, ...] | None = None
    databases: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if any(key.value.split() != [key.value] for key in self.keys):
            raise ValueError("keys must not be empty or hold white space: no client could send such a key")
        origin_pattern(self.origins)

    @property
    def has_credentials(self) -> bool:
        return bool(self.keys or self.jwt)

    def lists(self, patterns: tuple[str, ...], table: Table) -> bool:
        """Whether the table fits an entry of `allow_tables` or `jwt.tables`."""
        listed = (Table.parse(pattern, self.clickhouse.database) for pattern in patterns)
        return any(each.database == table.database and fnmatchcase(table.name, each.name) for each in listed)


class PluginSettings(Struct, frozen=True):
    enabled: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    hook_timeout: Duration = Duration(30)


class Settings(Struct, frozen=True):
    tenants: dict[str, TenantSettings]
    server: ServerSettings = ServerSettings()
    log: LogSettings = LogSettings()
    nats: NatsSettings = NatsSettings()
    batch: BatchSettings = BatchSettings()
    backoff: BackoffSettings = BackoffSettings()
    plugins: PluginSettings = PluginSettings()
    plugin_tables: dict[str, dict[str, Any]] = {}
    """Each `[plugins.NAME]` as written: only the plugin knows its types."""
    files: frozenset[Path] = frozenset()
    """The settings file and the secrets' files that this snapshot was read from."""

    def __repr__(self) -> str:
        return "Settings(...)"  # plugin_tables holds secrets that are not marked as such

    def table(self, tenant: str, table: Table) -> TableSettings:
        owner, name = self.tenants[tenant], str(table)
        if found := name if name in owner.tables else best_match(owner.tables, name):
            return owner.tables[found]
        return TableSettings(self.batch, owner.dead_letters, owner.clickhouse.settings)

    def row_plugins(self) -> dict[LaneKey, tuple[str, ...]]:
        """The tables and patterns that have `plugins`, with their names."""
        return {
            LaneKey(name, Table.parse(table, "")): own.plugins
            for name, tenant in self.tenants.items()
            for table, own in tenant.tables.items()
            if own.plugins
        }

    def may_write(self, tenant: str, table: Table) -> bool:
        """A tenant has its database and those it lists. Listing none, `default` has all but others'."""
        owner = self.tenants[tenant]
        home = owner.clickhouse.database
        if owner.allow_tables is not None:
            return owner.lists(owner.allow_tables, table)
        if table.database == home or table.database in (owner.databases or ()):
            return True
        if tenant != DEFAULT_TENANT or owner.databases is not None or table.database == "system":
            return False
        return not any(
            table.database in (other.clickhouse.database, *(other.databases or ()))
            for other in self.tenants.values()
            if set(other.clickhouse.urls) & set(owner.clickhouse.urls)
        )
