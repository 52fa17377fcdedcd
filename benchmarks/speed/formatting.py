"""Numbers as Markdown."""

from collections.abc import Sequence
from statistics import median

from benchmarks.markdown import Row


def format_number(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{value:,.0f}"


def format_duration(*seconds: float) -> str:
    """The median and, of several, the range."""
    median_seconds = median(seconds)
    scale, unit = (1, "s") if median_seconds >= 1 else (1e3, "ms") if median_seconds >= 1e-3 else (1e6, "µs")
    value_range = (
        f" ({format_number(scale * min(seconds))} to {format_number(scale * max(seconds))})"
        if len(seconds) > 1
        else ""
    )
    return f"{format_number(scale * median_seconds)} {unit}{value_range}"


def format_memory(megabytes: float) -> str:
    return f"{megabytes / 1000:.2f} GB"


def format_ratio(t2da_seconds: Sequence[float], peer_seconds: Sequence[float]) -> str:
    return f"{format_number(median(peer_seconds) / median(t2da_seconds))}x"


def format_comparison(
    work: str,
    t2da_seconds: Sequence[float],
    peer_seconds: Sequence[float],
    target: float,
    is_lower_bound: bool = False,
) -> Row:
    """A row of the first table. `is_lower_bound`: the peer was stopped before it reached the target."""
    over, met = "over " * is_lower_bound, median(peer_seconds) / median(t2da_seconds) >= target
    verdict = "met" if met else "not shown" if is_lower_bound else "**missed**"
    times = format_duration(median(t2da_seconds)), over + format_duration(median(peer_seconds))
    return (
        work,
        *times,
        over + format_ratio(t2da_seconds, peer_seconds),
        f"{format_number(target)}x, {verdict}",
    )
