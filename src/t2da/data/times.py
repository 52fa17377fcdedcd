"""Conversion of a time column to seconds."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from t2da.data.diagnostics import Diagnostics
from t2da.data.options import ReadOptions
from t2da.errors import UserError
from t2da.feature_names import normalize_name

UNITS = {"d": 86400.0, "h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
UNIT_SPELLINGS = UNITS | {"m": 60.0, "sec": 1.0, "µs": 1e-6, "days": 86400.0, "day": 86400.0}
UNIT_SPELLINGS |= {"hours": 3600.0, "minutes": 60.0, "seconds": 1.0, "millis": 1e-3, "milliseconds": 1e-3}
EPOCH_UNITS = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3))  # the minimum value, and its unit
SERIAL_DAYS = (36_000, 55_000)  # the years 1998 to 2050
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH = rf"(?P<month>{'|'.join(MONTHS)})[a-z]*\.?"
NAMED_DATES = [
    re.compile(rf"{start}[-, ]+(?P<year>\d{{4}}|\d\d)\b")
    for start in (rf"(?P<day>\d\d?)[-. ]+{MONTH}", rf"{MONTH} (?P<day>\d\d?)")
]
YEAR, DAY, HOUR = 365 * 86400, 86400, 3600
WEEKDAY_OR_ZONE = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? |(?<=[\dm]) (utc|[a-z]{2,3}t)$")
CTIME = re.compile(r"([a-z]{3}) +(\d\d?) (\S+) (\d{4})")  # Mar  9 23:59:50 2024
CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+):(\d\d(?:\.\d+)?)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?")
DATE = re.compile(r"(\d{1,4})[-./](\d\d?)[-./](\d{1,4})(?:[ t_,]+(.*))?")
NUMBER = re.compile(r"\d+(\.\d+)?")
DECIMAL_MARK = re.compile(r"(?<=\d),(?=\d)|(?<=:\d\d:\d\d):(?=\d{3})")  # 0,5 or 09:30:00:250
DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?) ?([a-zµ]+) ?")

ReportRows = Callable[[np.ndarray, str], None]


def round_seconds(seconds: float) -> float:
    """To four digits, beyond which clocks and formats round differently."""
    return float(f"{seconds:.4g}")


def scale_to_seconds(values: np.ndarray, column: str, options: ReadOptions) -> np.ndarray:
    """Numeric times, whose unit is given by the option, the column name's suffix or the values."""
    suffix = re.search(r"[_(\[]([a-zµ]+)[)\]]?$", normalize_name(column))
    unit = UNIT_SPELLINGS.get(options.time_unit or (suffix[1] if suffix else ""))
    if not unit and (seconds := _parse_compact_dates(values)) is not None:
        return seconds
    return values * (unit or _infer_unit(values))


def _parse_compact_dates(values: np.ndarray) -> np.ndarray | None:
    """Seconds, if all `values` have the form YYYYMMDD, YYYYMMDDhhmm or YYYYMMDDhhmmss."""
    scale = next((scale for scale in (1, 100, 10**6) if 1990e10 < values[0] * scale < 2100e10), None)
    if scale is None or not np.isfinite(values).all():
        return None
    values = values * scale
    month, day, hour, minute = (values // 10**power % 100 for power in (8, 6, 4, 2))
    second = values % 100
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & (values // 1e10 < 2100)
    if not np.all(is_valid & (hour < 24) & (minute < 60) & (second < 60)):
        return None
    months = ((values // 1e10 - 1970) * 12 + month - 1).astype(np.int64).astype("M8[M]")
    return months.astype("M8[s]").astype(np.float64) + (day - 1) * DAY + hour * HOUR + minute * 60 + second


def _infer_unit(values: np.ndarray) -> float:
    if SERIAL_DAYS[0] < values[0] < SERIAL_DAYS[1] and len(intervals := np.diff(np.unique(values[:1000]))):
        # As seconds, a spreadsheet's serial dates would be implausibly close, or at an odd rate.
        minutes = np.median(intervals) * DAY / 60
        if minutes < 0.7 or np.isclose(minutes, (1, 2, 5, 10, 15), rtol=0.02).any():
            return DAY
    return next((unit for low, unit in EPOCH_UNITS if values[0] >= low), 1.0)


def parse_times(texts: Any, options: ReadOptions, diagnostics: Diagnostics, report: ReportRows) -> np.ndarray:
    """(R,) float64 seconds, from an Arrow array of dates, clock times or durations."""
    import pyarrow as pa

    with suppress(pa.ArrowInvalid):
        return scale_to_seconds(texts.cast(pa.float64()).to_numpy(), "", options)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # ISO 8601, vectorized
            return texts.cast(pa.timestamp("ns", zone)).to_numpy().astype("m8[ns]") / np.timedelta64(1, "s")
    cells = [(text or "").strip().lower() for text in texts.to_pylist()]
    cells = [DECIMAL_MARK.sub(".", WEEKDAY_OR_ZONE.sub("", cell)) for cell in cells]
    if sum(map(bool, map(NUMBER.fullmatch, cells))) >= len(cells) / 2:
        cells = [f"{cell}s" if NUMBER.fullmatch(cell) else "" for cell in cells]  # the others are errors
    unit = _infer_last_field_unit(cells, options, diagnostics)
    results = {}
    orders = [options.date_order] if options.date_order else ["day_first", "month_first"]
    for order in orders if any(_needs_date_order(cell) for cell in cells) else orders[:1]:
        results[order] = np.array([_parse_time(cell, unit, order == "day_first") for cell in cells])
    # The wrong order gives invalid dates, or jumps of a month between consecutive days.
    best, *others = sorted(results.values(), key=lambda seconds: (np.isnan(seconds).sum(), np.ptp(seconds)))
    invalid = np.flatnonzero(np.isnan(best))
    for index in invalid[:10]:
        message = f"{texts[index].as_py()!r} is not a time. Use seconds, or the form 2024-01-31 09:30:00.250."
        report(np.array([index]), message)
    if others and not len(invalid) and np.any((np.diff(best) < 0) != (np.diff(others[0]) < 0)):
        raise UserError(
            f"The order of dates such as {cells[0]!r} is ambiguous. Use --set data.date_order=day_first or "
            "month_first."
        )
    return np.nan_to_num(best)


def correct_intervals(times: np.ndarray, is_inner: np.ndarray) -> np.ndarray:
    """(R - 1,) the differences of `times`, corrected for midnight, mm:ss overflow and daylight saving.

    `is_inner` (R - 1,) selects the pairs of rows that belong to one episode.
    """
    intervals = np.diff(times)
    forward = intervals[is_inner & (intervals > 0)]
    suspects = np.flatnonzero(is_inner & ((intervals <= 0) | (intervals > HOUR)))
    if not len(suspects) or len(forward) < 2 * np.count_nonzero(intervals[suspects] < 0) or not len(forward):
        return intervals
    typical, values, ends = np.median(forward), intervals[suspects], times[suspects + 1]
    # Clocks change early on a Sunday in March, April, September, October or November. Day 3 was a Sunday.
    months = np.clip(ends, 0, 1e11).astype("M8[s]").astype("M8[M]").astype(int) % 12 + 1
    is_change = (ends > YEAR) & (ends // DAY % 7 == 3) & (ends % DAY <= 4 * HOUR + typical)
    is_change &= np.isin(months, (3, 4, 9, 10, 11))
    for shift, is_possible in ((HOUR, values <= 0), (DAY // 2, values < 0), (-HOUR, is_change)):
        matches = is_possible & (np.abs(values + shift - typical) < typical / 2)
        intervals[suspects[matches]] = values[matches] + shift
    if times.min() >= 0 and times.max() < DAY:
        intervals[suspects[intervals[suspects] < -DAY / 2]] += DAY
    return intervals


def _needs_date_order(cell: str) -> bool:
    return bool((match := DATE.fullmatch(cell)) and len(match[1]) < 4)


def _infer_last_field_unit(cells: list[str], options: ReadOptions, diagnostics: Diagnostics) -> float:
    """1 if times with two fields are mm:ss, and 60 if they are hh:mm."""
    if options.time_unit:
        return UNITS[options.time_unit]
    matches = [match for cell in cells if (match := CLOCK.fullmatch(cell))]
    pairs = [match for match in matches if not match[4] and not match[5]]
    firsts = {int(match[2]) for match in pairs}
    if not pairs or (max(firsts) == 23 and min(firsts) == 0 and len(firsts) < 24):  # across midnight
        return 60.0
    # Elapsed times gain a third field after an hour.
    if max(firsts) > 24 or len(pairs) < len(matches) or any("." in pair[3] for pair in pairs):
        return 1.0
    is_elapsed = 0 in firsts and 23 not in firsts
    form, other = ("mm:ss", "min") if is_elapsed else ("hh:mm", "s")
    diagnostics.add_warning(
        f"Times such as {pairs[-1][0]} are read as {form}. If not, set data.time_unit={other}."
    )
    return 1.0 if is_elapsed else 60.0


def _parse_time(cell: str, last_field_unit: float, is_day_first: bool) -> float:
    """Seconds, or NaN if `cell` is invalid."""
    if clock := CLOCK.fullmatch(cell):
        days, first, second, third, meridiem = clock.groups()
        hours = int(first) % 12 + 12 * (meridiem == "pm") if meridiem else int(first)
        seconds = (60 * hours + float(second)) * (60 if third or meridiem else last_field_unit)
        return DAY * int(days or 0) + seconds + float(third or 0)
    with suppress(ValueError):
        text = f"1970-01-01 {cell}" if cell[2:3] == ":" else cell
        moment = datetime.fromisoformat(text.upper())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    cell = match.expand(r"\2 \1 \4 \3") if (match := CTIME.fullmatch(cell)) else cell
    for pattern in NAMED_DATES:
        if match := pattern.match(cell):
            month = MONTHS.index(match["month"]) + 1
            return _parse_time(f"{match['day']}/{month}/{match['year']}{cell[match.end() :]}", 60.0, True)
    if date := DATE.fullmatch(cell):
        year, month, day = map(int, date.group(1, 2, 3) if len(date[1]) == 4 else date.group(3, 2, 1))
        month, day = (month, day) if is_day_first or len(date[1]) == 4 else (day, month)
        with suppress(ValueError):
            midnight = datetime(year + 2000 * (year < 100), month, day, tzinfo=UTC).timestamp()
            return midnight + _parse_time(date[4] or "0:00", 60.0, is_day_first)
    text = cell.removeprefix("p").replace("t", "") if cell.startswith("p") else cell  # ISO 8601: PT1M30S
    if text and not DURATION_TERM.sub("", text):
        return sum(
            float(value) * UNIT_SPELLINGS.get(unit, np.nan) for value, unit in DURATION_TERM.findall(text)
        )
    return np.nan
