"""Dates and times: reads the usual spellings, and writes one that every ClickHouse version reads alike."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

from sidecar.formats.json_values import Number, Value, quote
from sidecar.schema import columns
from sidecar.schema.options import Options
from sidecar.schema.values import Mismatch, Rule, TooFine

_DAY = (
    r"(?P<year>\d{4})(?P<dash>[-/.])(?P<month>\d\d?)(?P=dash)(?P<day>\d\d?)"
    r"|(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)(?P=mark) ?(?P<last>\d{4})"
    r"|(?P<basic>\d{8})"
    r"|(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<worded>\d\d?[- ][a-z]{3,9}\.?[- ]\d{4}|[a-z]{3,9}\.? \d\d?,? \d{4})"
)
_CLOCK = r"(?P<clock>\d\d?:\d\d(?::\d\d)?|\d{6})(?:[.,](?P<fraction>\d{1,30}))?(?:\s?(?P<half>[ap])m)?"
_ZONE = r"(?P<zone>z|utc|gmt|(?P<sign>[+-])(?P<hours>[01]\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?(?: utc)?)"
_STAMP = rf"(?ai)(?:{_DAY})(?:(?:t|,? +){_CLOCK} ?{_ZONE}?)?"
_EPOCH = r"(?a)(-?)(\d{1,20})(?:\.(\d{1,30}))?"
_START = datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = "january february march april may june july august september october november december"
_NAME_THE_UNIT = "write it as ISO 8601 or, if it counts from 1970, give its unit with epoch=s, ms, us or ns"
_TOO_FINE = "digits of its second would be lost, which truncate_times=true allows"
_NAME_THE_DAYS = (
    "it looks like a day number: add epoch=days if it counts days from 1970, but a spreadsheet counts from "
    "1900, so format such a cell as a date"
)
_DAY_DIGITS = 6
"""A number of up to this many digits may count days."""
_DURATION = r"(?ai)(-?)(\d{1,3}):([0-5]\d)(?::([0-5]\d)(?:[.,](\d{1,30}))?)?(?:\s?([ap])m)?"
_UNIT_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_UNIT_BY_LENGTH = {9: "s", 10: "s", 12: "ms", 13: "ms", 15: "us", 16: "us", 18: "ns", 19: "ns"}

# For the shortcuts: the days of every year, and the leap days of this century.
_MONTH_DAY = "(?:0[1-9]|1[0-2])-(?:[12][0-8]|0[1-9]|19)|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_LEAP_DAY = "20(?:[02468][048]|[13579][26])-02-29"


class _Unreadable(Exception):
    """A time with two readings. The message is the remedy."""


class _TimeReader:
    """Reads a time as whole seconds, with a zone if it had one, and the digits of its fraction."""

    def __init__(self, options: Options, expected: str, *, is_date: bool = False) -> None:
        self._options = options
        self._unit = _unit(options)
        self._is_date = is_date
        self._expected = expected
        self._stamp = re.compile(_STAMP).fullmatch
        self._epoch = re.compile(_EPOCH).fullmatch

    def __call__(self, value: Value) -> tuple[datetime, str]:
        remedy = "write it as ISO 8601, such as 2026-12-31 or 2026-12-31T23:59:00Z"
        if isinstance(value, str):
            text = value.strip().replace("\u202f", " ").replace("\u00a0", " ")
            try:
                epoch, stamp = self._epoch(text), None
                if not epoch or (len(text) == 8 and not self._unit):
                    stamp = self._stamp(text)
                if stamp:
                    return self._from_stamp(stamp), (stamp["fraction"] or "").rstrip("0")
                if epoch:
                    return self._from_epoch(*epoch.groups(""))
            except _Unreadable as error:
                remedy = str(error)
            except (ValueError, OverflowError):
                remedy = _NAME_THE_UNIT if text.isdigit() else "the calendar has no such day or time"
        raise Mismatch(value, self._expected, "" if value is None else remedy)

    def _from_epoch(self, sign: str, whole: str, fraction: str) -> tuple[datetime, str]:
        if len(whole) <= _DAY_DIGITS and (whole + fraction).strip("0"):
            if self._options.epoch == "days" and not fraction.strip("0"):
                return datetime(1970, 1, 1) + timedelta(days=int(sign + whole)), ""
            # So few seconds would make nearly every day number the date 1970-01-01.
            if self._is_date or not self._unit:
                raise _Unreadable(_NAME_THE_DAYS)
        unit = self._unit or ("s" if whole == "0" else _UNIT_BY_LENGTH.get(len(whole)))
        # Twelve digits that begin with a century are more likely 202612312359 than a time in 1976.
        if not unit or (not self._unit and len(whole) == 12 and whole[:2] in ("19", "20")):
            raise _Unreadable(_NAME_THE_UNIT)
        places = _UNIT_DIGITS[unit] + len(fraction)
        seconds, rest = divmod(int(sign + whole + fraction), 10**places)
        moment = _START + timedelta(seconds=seconds)
        return moment, str(rest).zfill(places).rstrip("0")

    def _from_stamp(self, stamp: re.Match[str]) -> datetime:
        return datetime.combine(self._day(stamp), _clock(stamp), _zone(stamp))

    def _day(self, stamp: re.Match[str]) -> date:
        if stamp["year"]:
            return date(int(stamp["year"]), int(stamp["month"]), int(stamp["day"]))
        if stamp["basic"]:
            return date.fromisoformat(stamp["basic"])
        if stamp["worded"]:
            word, day, year = sorted(re.findall(r"\w+", stamp["worded"].lower()), key=str.isdigit)
            (month,) = (n for n, name in enumerate(_MONTHS.split(), 1) if name.startswith(word))
            return date(int(year), month, int(day))
        first, second = int(stamp["first"]), int(stamp["second"])
        order = self._options.date_order
        if not order and stamp["mark"] != ".":
            # Even 13/04: a writer that is accepted late in the month would fail on the first of the next.
            raise _Unreadable("say which comes first, day or month, with date_order=dmy or date_order=mdy")
        day, month = (second, first) if order == "mdy" else (first, second)
        return date(int(stamp["last"]), month, day)


def _clock(stamp: re.Match[str]) -> time:
    text = stamp["clock"]
    if not text:
        return time()
    hour, minute, *second = map(int, text.split(":") if ":" in text else (text[:2], text[2:4], text[4:]))
    if (stamp["fraction"] and not second) or (stamp["half"] and not 1 <= hour <= 12):
        raise ValueError(text)
    if stamp["half"]:
        hour = hour % 12 + (12 if stamp["half"] in "pP" else 0)
    return time(hour, minute, second[0] if second else 0)


def _zone(stamp: re.Match[str]) -> tzinfo | None:
    if not stamp["sign"]:
        return UTC if stamp["zone"] else None
    offset = timedelta(hours=int(stamp["hours"]), minutes=int(stamp["minutes"] or 0))
    return timezone(offset if stamp["sign"] == "+" else -offset)


def day(name: str, options: Options) -> Rule:
    low, high = ("1970-01-01", "2149-06-06") if name == "Date" else ("1900-01-01", "2299-12-31")
    expected = f"a date from {low} to {high} ({name})"
    read = _TimeReader(options, expected, is_date=True)

    years = f"(?:20[0-9]|19[{low[2]}-9])[0-9]"
    pattern = f'"(?:{years}-(?:{_MONTH_DAY})|{_LEAP_DAY})"'

    def convert(value: Value) -> str:
        moment, fraction = read(value)
        text = moment.date().isoformat()
        if not low <= text <= high:
            raise Mismatch(value, expected)
        if (fraction or moment.time() != time()) and not options.truncate_times:
            raise Mismatch(value, expected, "its time of day would be lost, which truncate_times=true allows")
        return f'"{text}"'

    return _rule(convert, pattern)


def moment(scale: int | None, zone_name: str, options: Options) -> Rule:
    """The rule of DateTime64(scale), or of DateTime if there is no scale."""
    low, high = datetime(1900, 1, 1, tzinfo=UTC), datetime(2299, 12, 31, 23, 59, 59, tzinfo=UTC)
    if scale is None:
        low, high = _START, datetime.fromtimestamp(2**32 - 1, UTC)
    elif scale == 9:
        high = datetime.fromtimestamp(2**63 // 10**9 - 1, UTC)
    name, places = "DateTime" if scale is None else f"DateTime64({scale})", scale or 0
    expected = f"a time from {low.date()} to {high.date()} ({name})"
    read = _TimeReader(options, expected)
    zone = _find_zone(zone_name)

    def convert(value: Value) -> str:
        moment, fraction = read(value)
        if len(fraction) > places and not options.truncate_times:
            raise TooFine(value, expected, _TOO_FINE)
        fraction = "." + fraction[:places].ljust(places, "0") if fraction and places else ""
        if fraction and (moment if moment.tzinfo else moment.replace(tzinfo=zone)) < _START:
            remedy = "ClickHouse 24.8 misreads a fraction of a second before 1970, so send whole seconds"
            raise Mismatch(value, expected, remedy)
        if moment.tzinfo:
            if not low <= moment <= high:
                raise Mismatch(value, expected)
            return f'"{moment.astimezone(UTC).isoformat()[:19]}{fraction}Z"'
        # ClickHouse's calendar ends at these years by the wall clock too.
        if not (low.year <= moment.year <= high.year and low <= moment.replace(tzinfo=zone) <= high):
            raise Mismatch(value, expected)
        if _is_skipped(moment, zone):
            raise Mismatch(value, expected, f"the clocks of {zone_name} skip that time, so give its offset")
        return f'"{moment}{fraction}"'

    pattern = _pattern(scale, zone, options)
    proof = columns.times_of_one_hour(pattern, 9 if options.truncate_times else places)
    return _rule(convert, pattern)._replace(proof=proof)


def clock(scale: int | None, options: Options) -> Rule:
    """The rule of Time64(scale), or of Time if there is no scale."""
    name, places = "Time" if scale is None else f"Time64({scale})", scale or 0
    expected = f"a time from -999:59:59 to 999:59:59 ({name})"

    def convert(value: Value) -> str:
        unit = _unit(options) or (
            "s" if scale is None and isinstance(value, Number) and "." not in value else ""
        )
        sign, seconds, fraction = _read_duration(value, unit, expected)
        if seconds >= 1000 * 3600:
            raise Mismatch(value, expected)
        if len(fraction := fraction.rstrip("0")) > places and not options.truncate_times:
            raise TooFine(value, expected, _TOO_FINE)
        fraction = "." + fraction[:places] if fraction and places else ""
        return f'"{sign}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}"'

    fraction = rf"(?:\.[0-9]{{1,{scale}}}|)" if scale else ""
    return _rule(convert, f'"[0-9][0-9]:[0-5][0-9]:[0-5][0-9]{fraction}"')


def _read_duration(value: Value, unit: str, expected: str) -> tuple[str, int, str]:
    """The sign, the whole seconds and the digits of the fraction."""
    text = value.strip().replace("\u202f", " ") if isinstance(value, str) else ""
    if number := re.fullmatch(_EPOCH, text):
        sign, whole, fraction = number.groups("")
        if not unit:
            raise Mismatch(
                value, expected, "write it like 23:59:00, or give its unit with epoch=s, ms, us or ns"
            )
        places = _UNIT_DIGITS[unit] + len(fraction)
        count, rest = divmod(int(whole + fraction), 10**places)
        return sign, count, str(rest).zfill(places)
    if found := re.fullmatch(_DURATION, text):
        sign, hours, minutes, seconds, fraction, half = found.groups("")
        # 10:30 alone is hours and minutes to most people, but minutes and seconds to ClickHouse.
        if 1 <= int(hours) <= 12 and not sign if half else seconds:
            hour = int(hours) % 12 + 12 * (half in "pP") if half else int(hours)
            return sign, hour * 3600 + int(minutes) * 60 + int(seconds or 0), fraction
    raise Mismatch(
        value, expected, "" if value is None else "write hours, minutes and seconds, like 23:59:00"
    )


def _unit(options: Options) -> str:
    """The chosen unit of numbers that do not count days, if any."""
    return options.epoch if options.epoch in _UNIT_DIGITS else ""


def _rule(convert: Callable[[Value], str], pattern: str) -> Rule:
    """Skips `convert` for a time that matches the pattern, in a row that is rewritten for another reason."""
    is_good = re.compile(pattern).fullmatch

    def unless_good(value: Value) -> str:
        return text if isinstance(value, str) and is_good(text := quote(value)) else convert(value)

    return Rule(unless_good, pattern=pattern)


def _pattern(scale: int | None, zone: tzinfo, options: Options) -> str:
    """ISO 8601 in this century, and for DateTime also seconds since 1970."""
    # An empty alternative matches in half the time of an optional group.
    fraction = rf"(?:\.[0-9]{{1,{scale}}}0*|)" if scale else r"(?:\.0+|)"
    if options.truncate_times:
        fraction = r"(?:\.[0-9]{1,9}|)"
    skipped = _skipped_hours(zone)
    # This looks back at the month, day and hour from just after the hour.
    hour = "(?:[01][0-9]|2[0-3])" + (f"(?<!{skipped})" if skipped else "")
    offset = "(?:Z|[+-](?:0[0-9]|1[0-4]):[0-5][0-9]|)"
    stamp = (
        f'"(?:20[0-9][0-9]-(?:{_MONTH_DAY})|{_LEAP_DAY})[ T]{hour}:[0-5][0-9]:[0-5][0-9]{fraction}{offset}"'
    )
    return stamp + "|[1-3][0-9]{9}" if scale is None and _unit(options) in ("", "s") else stamp


def _find_zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        # ClickHouse also knows zones such as Fixed/UTC+05:00:00, which skip no hour.
        return UTC


def _is_skipped(moment: datetime, zone: tzinfo) -> bool:
    return (zone.utcoffset(moment) or timedelta()) < (zone.utcoffset(moment.replace(fold=1)) or timedelta())


@cache
def _skipped_hours(zone: tzinfo) -> str:
    """A pattern of fixed width that covers each `MM-DD hh` in which the zone skips time this century."""
    days = [datetime(1999, 12, 31) + timedelta(days=n) for n in range(36530)]
    offsets = [zone.utcoffset(day) or timedelta() for day in days]
    skipped = [
        moment
        for day, before, after in zip(days, offsets, offsets[1:], strict=False)
        if before < after
        for moment in (day + timedelta(minutes=minutes) for minutes in range(-60, 1500, 15))
        if _is_skipped(moment, zone)
    ]
    if not skipped:
        return ""
    months, dates, hours = (
        "|".join(sorted({f"{moment:{part}}" for moment in skipped})) for part in ("%m", "%d", "%H")
    )
    return f"(?:{months})-(?:{dates}).(?:{hours})"
