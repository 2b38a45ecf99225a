"""Tells the format and the encoding of a body of /v1/ingest."""

import codecs
import json
import re
from email.message import Message
from functools import lru_cache

from sidecar.formats.base import FramingError
from sidecar.model import UserError
from sidecar.schema.options import Options

_JSON = r"(application|text)/(x-)?(json|ndjson|jsonl|json-?lines|.+\+json)"
_DELIMITED = r"(application|text)/(x-)?(csv|tsv|(comma|tab)-separated-values|vnd\.ms-excel)"
_UNTOLD = ("", "text/plain", "application/octet-stream", "application/x-www-form-urlencoded")
# Python counts these among its text encodings, but no file is saved in them.
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined")


class UnsupportedType(UserError):
    """A content type or charset that is not read here."""


class GrowsTooLarge(UserError):
    """A body that is too large once each row is JSON, with its columns' names and any claims in it."""


def may_be_clean(content_type: str, options: Options) -> bool:
    """Whether a body of this type may be offered to `Checker.clean` first. Raises UnsupportedType."""
    is_json, charset = _parse(content_type)
    charset = options.charset or charset
    return is_json is not False and (not charset or _codec(charset) == "utf-8")


def identify(start: bytes, content_type: str, options: Options) -> tuple[bool, str]:
    """Whether a body that starts so is JSON rather than CSV or TSV, and its encoding."""
    is_json, charset = _parse(content_type)
    charset = options.charset or charset
    encoding = _codec(charset) if charset else json.detect_encoding(start)
    if is_json is None:
        opening = start[:4096].decode(encoding, errors="ignore").lstrip("\ufeff \t\r\n")
        is_json = opening.startswith(("{", "["))
    return is_json, encoding


def undecodable(error: UnicodeError) -> FramingError:
    return FramingError(
        f"the body is not text in the expected encoding ({error}): save it as UTF-8 (in Excel, CSV UTF-8), "
        "or name its encoding, as in charset=windows-1252. A compressed body needs Content-Encoding, and "
        "a workbook must be saved as CSV"
    )


@lru_cache(64)
def _parse(content_type: str) -> tuple[bool | None, str]:
    media = content_type.partition(";")[0].strip().lower()
    header = Message()
    header["Content-Type"] = content_type
    charset = header.get_content_charset("")
    if media in _UNTOLD:
        return None, charset
    if (is_json := bool(re.fullmatch(_JSON, media))) or re.fullmatch(_DELIMITED, media):
        return is_json, charset
    raise UnsupportedType(
        f"the content type {media[:80]!r} is not read here: send the file itself as the body (curl "
        "--data-binary @FILE), as application/json, text/csv or text/tab-separated-values"
    )


@lru_cache(64)
def _codec(charset: str) -> str:
    try:
        name = codecs.lookup(charset).name
        if name not in _NOT_CHARSETS:
            "a".encode(name)
            return name
    except (LookupError, ValueError):
        pass
    raise UnsupportedType(f"the charset {charset[:40]!r} is unknown: name one such as utf-8 or windows-1252")
