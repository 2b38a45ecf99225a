import pytest

from sidecar.model import Table
from sidecar.settings.convert import SettingsError
from sidecar.settings.load import Source

URL = '[clickhouse]\nurl = "http://localhost:8123"\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text=URL, **variables):
        (path := tmp_path / "sidecar.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Source(path, {f"SIDECAR_{name}": value for name, value in variables.items()}).load()

    return read


def test_defaults(load):
    """A URL is all that is needed, and nothing listens beyond loopback."""
    settings = load()
    assert (str(settings.server.listen), str(settings.server.ops_listen)) == (
        "127.0.0.1:8124",
        "127.0.0.1:9124",
    )
    assert (settings.server.max_body, settings.batch.max_wait) == (64 << 20, 1)
    assert list(settings.tenants) == ["default"] and settings.tenants["default"].queue.max_bytes == 10 << 30


def test_files_as_people_save_them(load):
    """A BOM and CRLF change nothing; what is not UTF-8 is told so."""
    text = URL + 'password = "é"  # a comment\n'
    assert load(text.replace("\n", "\r\n").encode("utf-8-sig")) == load(text)
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(SettingsError, match="save it as UTF-8"):
            load(text.encode(encoding))


def test_the_environment_overrides_the_file(load):
    """Each value is read as its setting's type. Variables that are not ours are left alone."""
    settings = load(
        URL + 'user = "file"\ndatabase = "kept"\n[tenants.Acme-EU]\n',
        CLICKHOUSE__USER="007",
        CLICKHOUSE__PASSWORD="[1,2",
        CLICKHOUSE__URL="http://a:1, http://b:2",
        BATCH__MAX_ROWS="7",
        DEAD_LETTERS__ENABLED="false",
        PLUGINS__DISABLED='["alerts"]',
        PLUGINS__DLQ_CLICKHOUSE__TTL="1d",
        TENANTS__ACME_EU__KEYS="one,two",
        PORT="tcp://10.0.0.1:8124",
    )
    tenant = settings.tenants["Acme-EU"]
    server = tenant.clickhouse
    assert (server.user, server.password.value, server.database) == ("007", "[1,2", "kept")
    assert server.urls == ("http://a:1", "http://b:2")
    assert (settings.batch.max_rows, tenant.dead_letters.enabled) == (7, False)
    assert (settings.plugins.disabled, settings.plugin_tables) == (
        ("alerts",),
        {"dlq-clickhouse": {"ttl": "1d"}},
    )
    assert [key.value for key in tenant.keys] == ["one", "two"] and len(settings.tenants) == 2


def test_secrets_from_files(load, tmp_path):
    """The last newline is dropped, the file is watched, and a later layer's twin replaces the other."""
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbf pass word\r\n")
    (tmp_path / "keys").write_bytes(b"one\r\n\r\ntwo\r\n")
    text = URL + 'password_file = "password"\n[tenants.a]\nkeys_file = "keys"\nclickhouse.password = "own"\n'
    settings = load(text)
    assert [t.clickhouse.password.value for t in settings.tenants.values()] == [" pass word", "own"]
    assert [key.value for key in settings.tenants["a"].keys] == ["one", "two"]
    assert {path.name for path in settings.files} == {"sidecar.toml", "password", "keys"}
    assert load(text, CLICKHOUSE__PASSWORD="new").tenants["default"].clickhouse.password.value == "new"
    assert "pass word" not in repr(settings) + repr(settings.tenants)


def test_inheritance(load):
    """Tenants and tables take what they leave out from above; but not keys, nor another server's name."""
    settings = load(
        URL
        + """name = "main"
        settings = { insert_quorum = 2 }
        [batch]
        max_wait = "5s"
        [tables.events]
        batch.max_rows = 9
        [tenants.default]
        keys = ["k"]
        [tenants.near]
        clickhouse.database = "d"
        dead_letters.when_full = "drop_oldest"
        tables.events.settings.log_comment = "x"
        [tenants.far]
        clickhouse.url = "http://far:8123"
        """
    )
    assert [t.clickhouse.name for t in settings.tenants.values()] == ["main", "main", ""]
    assert settings.tenants["near"].keys == ()
    own, plain = (settings.table("near", Table("d", name)) for name in ("events", "other"))
    assert (own.batch.max_rows, own.batch.max_wait, plain.batch.max_rows) == (9, 5, 500_000)
    assert (own.settings, plain.settings) == ({"insert_quorum": 2, "log_comment": "x"}, {"insert_quorum": 2})
    assert own.dead_letters.when_full == plain.dead_letters.when_full == "drop_oldest"


@pytest.mark.parametrize(
    ("text", "names", "remedy"),
    [
        ("[sever]", "sever", "did you mean server?"),
        ('pasword = "hush"', "clickhouse.pasword", "did you mean password?"),
        ("[tenants.a.queue]\nsize = 1", "tenants.a.queue.size", "max_bytes"),
        ('[tables."d.t".batch]\nmax_row = 1', 'tables."d.t".batch.max_row', "did you mean max_rows?"),
        ('[queue]\nmax_bytes = "10G"', "queue.max_bytes", '"10GiB"'),
        ("[batch]\nmax_wait = 5", "batch.max_wait", '"30s"'),
        ("[batch]\nmax_rows = 0", "batch.max_rows", ">= 1"),
        ('[dead_letters]\nwhen_full = "drop"', "dead_letters.when_full", "drop_oldest, hold"),
        ("[server]\nlisten = 8124", "server.listen", '"127.0.0.1:8124"'),
        ('[server]\nmax_body = "100MiB"', "intake_memory", "raise it to 200MiB"),
        ('[nats]\nurl = "nats://n:4222"', "nats: namespace", "required"),
        ('[nats]\nurl = "nats://u:hush@n:4222"\nnamespace = "n"', "nats: url", "use user and password"),
        (
            '[tenants.a.clickhouse]\nurl = "http://u:hush/@h"',
            "tenants.a.clickhouse: url",
            "use user, password",
        ),
        ('[tenants.a.clickhouse]\nurl = "h:9000"', "tenants.a.clickhouse: url", "http://localhost:8123"),
        ("settings.async_insert = 1", "settings.async_insert", "remove it"),
        ("password = 12345", "clickhouse.password", "put it in quotes"),
        ('password = "hush"\npassword_file = "f"', "password_file", "not both"),
        ('password_file = "absent"', "clickhouse.password_file", "cannot read absent"),
        ('password = "hush', "sidecar.toml", "not valid TOML"),
        ('[tenants."a b"]', "tenants.a b", "letters, digits"),
        ('[tenants.a]\nkeys = "hush"', "tenants.a.keys", "array"),
        ('[tenants.a]\nkeys = ["hush "]', "tenants.a: keys", "white space"),
        ('[tenants.a]\nkeys = ["hush"]\n[tenants.b]\nkeys = ["hush"]', "a and b", "give each its own"),
        ("[tables.db.events]\nbuffer = false", 'tables."db".events', 'write [tables."db.events"]'),
        ('[tenants.a.clickhouse]\nurl = "http://h:8123 "', "clickhouse: url", "http://localhost:8123"),
        ('[tenants.a.clickhouse]\nurl = "http://localhost:8124/"', "own server.listen", "ClickHouse's port"),
        ("[tenants]\na = 1", "tenants.a", "write [tenants.a]"),
        ('[tables.".t"]', 'tables.".t"', "database.name"),
    ],
)
def test_errors(load, tmp_path, text, names, remedy):
    """Each names its key and a remedy, and quotes no secret."""
    with pytest.raises(SettingsError) as error:
        load(URL + text)
    message = str(error.value).replace(str(tmp_path), "")
    assert names in message and remedy in message and "hush" not in message


def test_errors_outside_the_file(load, tmp_path):
    """A missing file, a missing URL and a misspelt variable are named too."""
    with pytest.raises(SettingsError, match=r"cannot read .*absent\.toml"):
        Source(tmp_path / "absent.toml", {}).load()
    with pytest.raises(SettingsError, match="SIDECAR_CLICKHOUSE__URL"):
        load("")
    with pytest.raises(SettingsError, match=r"clickhouse\.ulr; did you mean url"):
        load(CLICKHOUSE__ULR="x")


@pytest.mark.parametrize("listen", ["0.0.0.0:8124", "[::]:8124", "10.0.0.1:8124", "myhost:8124"])
def test_beyond_loopback_every_tenant_needs_keys(load, listen):
    """Or an opt-in of its own."""
    keyed = URL + '[tenants.default]\nkeys = ["k"]\n[tenants.open]\n'
    for text, name in ((URL, "default"), (keyed, "open")):
        with pytest.raises(SettingsError, match=rf"set tenants\.{name}\.keys, or .*allow_anonymous"):
            load(text, SERVER__LISTEN=listen)
    assert str(load(keyed + "allow_anonymous = true", SERVER__LISTEN=listen).server.listen) == listen
    for local in ("localhost:1", "[::1]:1", "127.0.0.2:1"):
        assert load(SERVER__LISTEN=local).server.listen.is_loopback
