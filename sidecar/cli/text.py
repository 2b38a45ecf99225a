"""Text for the terminal. Control characters that a user or a server wrote are escaped."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import click

COLOURS = {"ok": "green", "info": "cyan", "warning": "yellow", "error": "red"}


def plain(value: object, keep: str = "") -> str:
    """With every character that could steer a terminal, but for those in `keep`, spelt as an escape."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(value))


def say(message: str, *, err: bool = False) -> None:
    click.echo(plain(message), err=err)


def report(severity: str, message: str, *, err: bool = False) -> None:
    click.echo(f"{click.style(plain(severity), fg=COLOURS.get(severity))}: {plain(message)}", err=err)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(value, indent=indent))


def rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def exact_bytes(letter: Mapping[str, Any], field: str) -> bytes:
    """A dead letter's `payload` or `header`, which comes in base64 too if it is not UTF-8."""
    encoded = letter.get(f"{field}_base64")
    return base64.b64decode(encoded) if encoded else str(letter[field]).encode()


def payload_text(letter: Mapping[str, Any]) -> str:
    """A dead letter's rows for a person to read. A byte that is not UTF-8 is spelt as an escape."""
    from sidecar.formats.registry import get_format

    if get_format(letter["format"]).is_binary:
        return f"({letter['format']}, which is binary: `sidecar dlq export --id {letter['id']}` writes it)"
    return exact_bytes(letter, "payload").decode(errors="backslashreplace")


def lane_name(lane: Mapping[str, Any]) -> str:
    """The tenant is empty for a stream that does not say whose it is."""
    return str(lane["table"]) if lane["tenant"] in ("default", "") else f"{lane['tenant']}: {lane['table']}"


def age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.0f}s"
