"""What a failed insert is blamed on. Pure: the one place that reads ClickHouse's errors."""

import re

from msgspec.structs import replace

from sidecar.clickhouse import codes
from sidecar.clickhouse.version import OLDEST_VERSION, is_supported
from sidecar.model import Failure, Kind

MAX_MESSAGE = 2000

# Rows are echoed inside messages, so a value can imitate any phrase. It cannot imitate the end of
# one, because ClickHouse closes every echo with a quote or follows it with words of its own.
_NAME = r"(?:\w+|`(?:[^`\\]|\\.)*`)"
_END = r"\.? \(\w+\)(?: \(version [\w.+-]+(?: \([\w .-]+\))?\))?\s*\Z"
_IN_VIEW = re.compile(rf": while pushing to view {_NAME}\.{_NAME}(?: \([0-9a-f-]+\))?{_END}")
_VIEW_TARGET = re.compile(rf" of materialized view {_NAME}\.{_NAME}(?: \([0-9a-f-]+\))?{_END}")
_IN_SETTING = re.compile(rf": while setting '\w+' to value '[^']*'{_END}")
_BAD_SWITCH = "Code: 467. DB::Exception: Cannot parse bool from string "
"""How 24.8 refuses a setting's value, without saying that it is a setting's."""
_SHARD_LINE = r"Wrote \d+ blocks and \d+ rows on shard \d+ replica \d+, \S+(?: \(average [\w ,]+\))?\n"
_SHARD_REPORT = re.compile(rf": Insertion status:\n(?:{_SHARD_LINE})+(?={_END})")
_RELAYED = re.compile(r"\s*Code: \d+\. DB::\w*Exception: Received from ")
_IN_INPUT = re.compile(r": While executing \w*(?:InputFormat|Native)\b")
_IN_EXPRESSION = re.compile(r"while executing 'FUNCTION |while converting (?:source )?column ")
_BAD_HEADER = re.compile(
    r"(?:Code: 117\. DB::Exception: )+(?:Unknown field found in format header|Unknown column with name)"
)
_CLOSING_NAME = re.compile(r"\. \([A-Z][A-Z_\d]+\)")
_VERSION = re.compile(r"\(version (\d+\.\d+)[\w.+-]*(?: \([\w .-]+\))?\)\s*\Z")


def classify(status: int, code: int, message: str) -> Failure:
    """`code` is the exception header's, or 0. Whatever is not recognised keeps the rows, in doubt."""
    if not code and (leading := re.match(r"\s*Code: (\d{1,6})", message)):
        code = int(leading[1])
    version = _VERSION.search(message[-200:])
    if code == codes.UNKNOWN_SETTING and version and not is_supported(version[1]):
        problem = f"ClickHouse {version[1]} is too old: the sidecar needs {OLDEST_VERSION} or newer"
        return Failure(Kind.SERVER, code, problem)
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
    if not code:  # something other than ClickHouse has answered, which says nothing about the table
        return (Kind.TOO_BIG, True) if status == 413 else (Kind.SERVER, status in (401, 403, 407, 414, 429))
    if _IN_VIEW.search(tail):
        return Kind.VIEW, False
    if code in codes.SERVER:
        return Kind.SERVER, code in codes.SERVER_REFUSALS
    if _VIEW_TARGET.search(tail):
        # A target that takes no inserts at all is found before the source is written.
        return (Kind.TABLE, True) if code in codes.TABLE_REFUSALS else (Kind.VIEW, False)
    if code == codes.MEMORY_LIMIT_EXCEEDED or (
        code == codes.TOO_MANY_PARTS and "Too many partitions for single INSERT block" in message[:200]
    ):
        return Kind.TOO_BIG, True
    if code in codes.TABLE:
        return Kind.TABLE, code in codes.TABLE_REFUSALS - codes.BETWEEN_COMMITS
    is_bad_setting = _IN_SETTING.search(tail) or message.startswith(_BAD_SWITCH)
    if code in codes.STATEMENT or _BAD_HEADER.match(message) or is_bad_setting:
        return Kind.STATEMENT, True
    if code in codes.ROW or _IN_INPUT.search(tail) or _IN_EXPRESSION.search(message):
        # A message that was cut short may have lost the words that blame a view.
        return Kind.ROW, bool(_CLOSING_NAME.search(tail))
    return Kind.TABLE, False


def is_unexplained(failure: Failure) -> bool:
    """Whether ClickHouse itself gave a code that could as well be one row's fault as the table's."""
    relayed = _RELAYED.match(failure.message) or ": Insertion status:" in failure.message
    return failure.kind is Kind.TABLE and failure.code not in {0, *codes.TABLE} and not relayed


def means_no_rows(failure: Failure) -> bool:
    """Up to 25.8 at least, this is how the table function `format` says that it has read no row."""
    return failure.code == codes.NOT_FOUND_COLUMN_IN_BLOCK and "There are only columns: ." in failure.message


def as_own(failure: Failure) -> Failure:
    """A view's failure as if the table itself had raised it, for where no table can have the rows yet."""
    if failure.code in codes.SERVER | codes.TABLE | codes.STATEMENT:
        return failure
    if failure.code == codes.MEMORY_LIMIT_EXCEEDED:
        return replace(failure, kind=Kind.TOO_BIG, refused=True)
    is_row = failure.code in codes.ROW
    return replace(failure, kind=Kind.ROW if is_row else Kind.TABLE, refused=is_row)
