"""Completes a server's config.xml and users.xml with what chdb needs in order to act as a server."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring

from sidecar.model import UserError

_ONLY_DEFAULT = "<clickhouse><users><default><password/></default></users></clickhouse>"
_SERVER_SETTINGS = {
    "allow_introspection_functions": "0",
    "default_format": "TabSeparated",
    "implicit_select": "0",
}
"""What a server has, where chdb's own defaults differ."""
_FIRST_LOGIN = """<first_login>
<http_authentication><server>first_login</server><scheme>basic</scheme></http_authentication>
</first_login>"""
"""Admits whoever logs in first. `chdb_server` runs that server, and logs in before anyone else can."""
_LOOPBACK = ("127.0.0.1:", "localhost:")
_READING = "<methods>GET,HEAD</methods>"
_REFUSE = """<handler><type>static</type><status>403</status><response_content>\
The embedded ClickHouse takes no requests from web pages. Use curl or a client, with 127.0.0.1 as the host.
</response_content></handler>"""


def server_config(xml: str, port: int) -> Element:
    """`xml`, made to listen on loopback and to read its logins from users.xml."""
    config = _parse("config", xml or "<clickhouse/>")
    _child(config, "listen_host").text = "127.0.0.1"
    _child(config, "http_port").text = str(port)
    # chdb lays a database of its own over the file system, where a table's name may mean a file or a
    # glob. Under another name it leaves `default` free to be an ordinary one.
    _child(config, "default_database").text = "_files"
    _child(config, "users_config", "users.xml")
    _child(_child(config, "access_control_improvements"), "select_from_system_db_requires_grant", "true")
    first_login = _child(_child(config, "http_authentication_servers"), "first_login")
    SubElement(first_login, "uri", from_env="FIRST_LOGIN_URL")
    _child(_child(config, "query_log"), "table", "query_log")
    if config.find("http_handlers") is None:
        config.append(_handlers())
    return config


def _handlers() -> Element:
    """ClickHouse's usual handlers, behind rules that refuse whatever a web page can send.

    Any page that the user opens can send to loopback, and ClickHouse lets it read the reply. Grants are no
    defence: in chdb a login with none reads any file with `SELECT file(...)`, and settings can write one.
    """
    other_host = _other_than(_LOOPBACK)
    signs_of_a_page = (
        # A browser names the page in every request but a GET or HEAD, and a recent one marks those too.
        ("", "Origin", ".+"),
        ("", "Sec-Fetch-Site", ".+"),
        # A page can replace the browser's name only in requests to its own host,
        (_READING, "User-Agent", "Mozilla/.*"),
        # whose name it may have pointed at loopback, in order to reach us or a sidecar before us.
        (_READING, "Host", other_host),
        (_READING, "X-Forwarded-Host", other_host),
    )
    rules = "".join(
        f"<rule>{methods}<headers><{header}>regex:{pattern}</{header}></headers>{_REFUSE}</rule>"
        for methods, header, pattern in signs_of_a_page
    )
    return fromstring(f"<http_handlers>{rules}<defaults/></http_handlers>")


def _other_than(beginnings: Sequence[str]) -> str:
    """A pattern for text that departs from all of these. ClickHouse's rules have no negation."""
    following: dict[str, str] = defaultdict(str)
    for beginning in beginnings:
        for at, character in enumerate(beginning):
            following[beginning[:at]] += character
    return "|".join(f"{re.escape(start)}[^{characters}].*" for start, characters in following.items())


def users_config(xml: str) -> Element:
    """`xml`, with a database and a profile for each user. It suits any server. Raises UserError."""
    config = _parse("users", xml or _ONLY_DEFAULT)
    _child(_child(config, "profiles"), "default")
    for user in _child(config, "users"):
        _child(user, "default_database", "default")
        _child(user, "profile", "default")
    return config


def adapt_users_to_chdb(config: Element) -> None:
    """Changes a `users_config` so that chdb starts with it, and has the default settings of a server."""
    profile = _child(_child(config, "profiles"), "default")
    for name, value in _SERVER_SETTINGS.items():
        _child(profile, name, value)
    _admit_chdb(_child(config, "users"))


def _admit_chdb(users: Element) -> None:
    """chdb starts its listeners in a session of `default`, which it opens with no password."""
    user = users.find("default")
    if user is None:
        user = SubElement(users, "default")
        SubElement(user, "grants")
    passwords = [part for part in user if "password" in part.tag]
    if not passwords or any(part.text for part in passwords):
        methods = _child(user, "auth_methods")
        for number, password in enumerate(passwords):
            user.remove(password)
            SubElement(methods, f"password{number}").append(password)
        methods.append(fromstring(_FIRST_LOGIN))
    if (grants := user.find("grants")) is not None:
        SubElement(grants, "query").text = "GRANT SYSTEM LISTEN ON *.*"


def _child(parent: Element, tag: str, text: str | None = None) -> Element:
    """Finds the child, or adds it with this text."""
    child = parent.find(tag)
    if child is None:
        child = SubElement(parent, tag)
        child.text = text
    return child


def _parse(name: str, xml: str) -> Element:
    try:
        return fromstring(xml)
    except ParseError as error:
        raise UserError(
            f"the embedded ClickHouse's {name} must be one <clickhouse> element: {error}"
        ) from None
