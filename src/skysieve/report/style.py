"""What all figures share."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skysieve.report.words import printable

P = ParamSpec("P")
BLUE, ORANGE, RED, GREEN, GREY = "#1f6fb2", "#d9822b", "#b3261e", "#2e7d4f", "#777777"

SETTINGS: Any = {
    "text.parse_math": False,  # users' names stay text, whatever dollar signs they hold
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """For figures that users also draw themselves, outside the report."""
    return house_style()(draw)


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """`count` axes in rows of at most `columns`, each `width` x `height` inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(width * columns, 4), height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def short(name: str, most: int = 28) -> str:
    name = printable(name)
    return name if len(name) <= most else name[: most - 1] + "…"


def rung_label(k: float) -> str:
    return "no cut" if np.isinf(k) else f"{k:g}"


def rung_title(k: float, unit: str) -> str:
    return "no cut" if np.isinf(k) else f"cut at {k:g} {unit}".rstrip()


def rung_axis(ax: Axes, scales: Sequence[float] | np.ndarray, unit: str) -> np.ndarray:
    """Put the rungs at even steps along x, and return their positions."""
    x = np.arange(len(scales))
    ax.set_xticks(x, [rung_label(k) for k in scales], rotation=60 if len(scales) > 7 else 0)
    ax.set(xlabel="scale cut" + (f" [{unit}]" if unit else ""), xlim=(-0.4, len(x) - 0.6))
    return x


def rung_colours(n: int) -> np.ndarray:
    colours: np.ndarray = mpl.colormaps["viridis"](np.linspace(0.85, 0.05, n))
    return colours


def data_uri(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
