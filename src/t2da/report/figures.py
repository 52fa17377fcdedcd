"""Matplotlib figures in one style, as inline images. pyplot is never used."""

import base64
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

BLUE, ORANGE, SLATE, GRAY, GREEN = "#2563eb", "#e8890c", "#334155", "#a8b2c1", "#16a34a"
MAX_LABEL_LENGTH = 28
STYLE = {
    "text.parse_math": False,  # a "$" in user text is literal
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "t2da",
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.labelcolor": SLATE,
    "xtick.color": SLATE,
    "ytick.color": SLATE,
    "lines.linewidth": 1.4,
    "legend.fontsize": 8,
    "legend.edgecolor": "none",
}


@dataclass(frozen=True)
class Panel:
    title: str
    image: str  # a data URI
    guide: str = ""  # what a good result looks like


@contextmanager
def apply_style() -> Iterator[None]:
    """Temporarily replace the user's matplotlibrc with STYLE."""
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@contextmanager
def add_figure(
    panels: list[Panel], title: str, width: float = 3.4, height: float = 2.3, guide: str = ""
) -> Iterator[Axes]:
    """Yield axes and append their figure to `panels`. Margins are fixed: automatic layout is 2x slower."""
    with apply_style():
        figure = Figure((width, height))
        axes = figure.add_axes((0.65 / width, 0.45 / height, 1 - 0.8 / width, 1 - 0.62 / height))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        yield axes
        image = BytesIO()
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    panels.append(Panel(title, encode_data_uri("image/svg+xml", image.getvalue()), guide))


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def format_label(text: str) -> str:
    """Truncate user text for an axis, and replace the control characters that SVG forbids."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"
