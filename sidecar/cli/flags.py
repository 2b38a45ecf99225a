"""Turns the URL parameters that a remedy names into the flags of `sidecar send`. Pure."""

import re

_WITH_VALUE = re.compile(r"\b(add|as in|or|with) (backslash|charset|date_order|decimal|delimiter|epoch)=")
_PHRASES = {
    "which truncate_times=true": "which --truncate-times",
    "truncate_times=true drops": "--truncate-times drops",
    "warning, and false refuses": "warning, and --no-truncate-times refuses",
    "with ignore_unknown=true": "with --ignore-unknown",
    "needs Content-Encoding": "needs its suffix, such as .gz",
    "with read_as ClickHouse": "with --read-as ClickHouse",
    "reads the body, so leave out ": "reads the file, so leave out --",
    "read_as takes": "--read-as takes",
    "refuses read_as": "refuses --read-as",
}
_FLAG = re.compile(r"--(date_order|ignore_unknown|truncate_times)\b")


def with_flags(message: str) -> str:
    """The words around a parameter are matched too, so that a quoted value such as "a?epoch=1" is kept."""
    message = _WITH_VALUE.sub(r"\1 --\2 ", message)
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return _FLAG.sub(lambda flag: flag[0].replace("_", "-"), message)
