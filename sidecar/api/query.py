"""Reads the query strings of the routes under /v1/."""

import math

from aiohttp import web

from sidecar.api.refusals import Refusal


def parameters(request: web.BaseRequest, *known: str, repeatable: tuple[str, ...] = ()) -> None:
    """A misspelt filter must not widen a purge, nor a misspelt `dry_run` make it real."""
    if unknown := request.query.keys() - set(known):
        raise Refusal(400, f"unknown parameter {min(unknown)[:60]!r}: use {', '.join(known) or 'none'}")
    for name in set(known) - {"id", *repeatable}:
        if len(request.query.getall(name, ())) > 1:
            raise Refusal(400, f"{name} is given twice: give it once")


def flag(request: web.BaseRequest, name: str, *, default: bool = False) -> bool:
    if (text := request.query.get(name, str(default)).lower()) not in ("true", "1", "false", "0"):
        raise Refusal(400, f"{name} must be true or false")
    return text in ("true", "1")


def number(request: web.BaseRequest, name: str, default: float, most: float) -> float:
    try:
        value = float(request.query.get(name, default))
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise Refusal(400, f"{name} must be a number from 0 to {most:g}")
    return value
