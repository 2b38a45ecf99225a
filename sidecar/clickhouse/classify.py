"""What a failed insert is blamed on. Pure: the one place that reads ClickHouse's errors."""

import re

from sidecar.model import Failure, Kind

MAX_MESSAGE = 2000

LOGIN_CODES = frozenset({192, 193, 194, 195, 516, 720})
MISSING_CODES = frozenset({60, 81})
GRANT_CODES = frozenset({291, 497})
TOO_MANY_PARTS = 252
"""Also stands for too many partitions in one insert."""

# Refusals come before anything is written. Any other server error can strike after a part is committed.
_SERVER_REFUSALS = LOGIN_CODES | {164, 201, 202, 203, 745}
_SERVER = _SERVER_REFUSALS | {95, 96, 159, 160, 173, 209, 210, 225, 236, 243, 244, 279, 297, 319, 364}
_SERVER |= {394, 425, 439, 499, 700, 735, 749, 762, 776, 777, 778, 904, 999, 1000}
_TABLE_REFUSALS = MISSING_CODES | GRANT_CODES | {242, 252, 285, 286, 692, 774}
_TABLE = _TABLE_REFUSALS | {254, 265, 289, 369, 415, 574}
_BETWEEN_COMMITS = frozenset({242, 286})
"""A replicated table can also raise these after it has committed the first of a batch's partitions."""
_STATEMENT = frozenset({15, 16, 44, 73, 115, 452})
_ROW = frozenset(
    {6, 25, 26, 27, 33, 38, 41, 69, 70, 72, 117, 130, 131, 321, 349, 376, 407, 467, 469, 675, 676, 691}
)

# Rows are echoed inside messages, so a value can imitate any phrase. It cannot imitate the end of
# one, because ClickHouse closes every echo with a quote or follows it with words of its own.
_NAME = r"(?:\w+|`(?:[^`\\]|\\.)*`)"
_END = r"\.? \(\w+\)(?: \(version [\w.+-]+(?: \([\w .-]+\))?\))?\s*\Z"
_IN_VIEW = re.compile(rf": while pushing to view {_NAME}\.{_NAME}(?: \([0-9a-f-]+\))?{_END}")
_VIEW_TARGET = re.compile(rf" of materialized view {_NAME}\.{_NAME}(?: \([0-9a-f-]+\))?{_END}")
_IN_SETTING = re.compile(rf": while setting '\w+' to value '[^']*'{_END}")
_SHARD_LINE = r"Wrote \d+ blocks and \d+ rows on shard \d+ replica \d+, \S+(?: \(average [\w ,]+\))?\n"
_SHARD_REPORT = re.compile(rf": Insertion status:\n(?:{_SHARD_LINE})+(?={_END})")
_RELAYED = re.compile(r"\s*Code: \d+\. DB::\w*Exception: Received from ")
_IN_INPUT = re.compile(r": While executing \w*(?:InputFormat|Native)\b")
_IN_EXPRESSION = re.compile(r"while executing 'FUNCTION |while converting (?:source )?column ")
_BAD_HEADER = re.compile(
    r"(?:Code: 117\. DB::Exception: )+(?:Unknown field found in format header|Unknown column with name)"
)
_CLOSING_NAME = re.compile(r"\. \([A-Z][A-Z_\d]+\)")
_AT_ROW = re.compile(r"\(at row (\d{1,12})\)|is violated at row (\d{1,12})")


def classify(status: int, code: int, message: str) -> Failure:
    """`code` is the exception header's, or 0. Whatever is not recognised keeps the rows, in doubt."""
    if not code and (leading := re.match(r"\s*Code: (\d{1,6})", message)):
        code = int(leading[1])
    own_words, reports = _SHARD_REPORT.subn("", message)
    kind, refused = _judge(status, code, own_words)
    if (reports or _RELAYED.match(message)) and kind is not Kind.ROW:
        refused = False  # by one shard of a Distributed table: the others may have taken their rows
    text = message.strip() or f"HTTP {status} with no message"
    if len(text) > MAX_MESSAGE:
        text = f"{text[: MAX_MESSAGE - 500]} … {text[-497:]}"
    return Failure(kind, code, text, refused)


def _judge(status: int, code: int, message: str) -> tuple[Kind, bool]:
    tail = message[-5000:]
    if not code:
        if status == 413:
            return Kind.TOO_BIG, True
        if status in (401, 403, 407, 429):
            return Kind.SERVER, True
        return (Kind.SERVER if status in (408, 502, 503, 504) else Kind.TABLE), False
    if _IN_VIEW.search(tail):
        return Kind.VIEW, False
    if code in _SERVER:
        return Kind.SERVER, code in _SERVER_REFUSALS
    if _VIEW_TARGET.search(tail):
        # A target that takes no inserts at all is found before the source is written.
        return (Kind.TABLE, True) if code in _TABLE_REFUSALS else (Kind.VIEW, False)
    if code == 241 or (
        code == TOO_MANY_PARTS and "Too many partitions for single INSERT block" in message[:200]
    ):
        return Kind.TOO_BIG, True
    if code in _TABLE:
        return Kind.TABLE, code in _TABLE_REFUSALS - _BETWEEN_COMMITS
    if code in _STATEMENT or _BAD_HEADER.match(message) or _IN_SETTING.search(tail):
        return Kind.STATEMENT, True
    if code in _ROW or _IN_INPUT.search(tail) or _IN_EXPRESSION.search(message):
        # A message that was cut short may have lost the words that blame a view.
        return Kind.ROW, bool(_CLOSING_NAME.search(tail))
    return Kind.TABLE, False


def row_hint(failure: Failure) -> int | None:
    """The row, from 0, that the message blames. Only a hint: a value can forge it."""
    found = _AT_ROW.findall(failure.message)
    return int("".join(found[-1])) - 1 if found else None
