"""The colours, layout and axes that all figures share."""

import base64
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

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


def _not_from_getdist(record: logging.LogRecord) -> bool:
    return record.module != "mcsamples"


@contextmanager
def house_style() -> Iterator[None]:
    """Our settings, whatever the user's, and no warnings about glyphs or GetDist's grids."""
    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        logging.getLogger().addFilter(_not_from_getdist)
        try:
            yield
        finally:
            logging.getLogger().removeFilter(_not_from_getdist)


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Decorates a figure that users also draw outside the report, to apply `house_style`."""
    return house_style()(draw)


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """`count` axes in rows of at most `columns`, each `width` x `height` inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(width * columns, 4), height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def legend_above(figure: Figure, colours: Mapping[str, str]) -> None:
    """One legend for all the panels, from each label's colour."""
    lines = [Line2D([], [], color=colour, linewidth=3) for colour in colours.values()]
    figure.legend(lines, list(colours), loc="outside upper center", ncols=3, fontsize=8)


def with_unit(label: str, unit: str) -> str:
    return f"{label} [{unit}]" if unit else label


def band_axis(ax: Axes, upper_edges: np.ndarray, unit: str, is_entry: bool) -> np.ndarray:
    """Put a statistic's bands, or a vector's entries, at even steps along x, and return those."""
    x = np.arange(len(upper_edges))
    ticks = x[:: -len(x) // 6]
    ax.set_xticks(ticks, [f"{float(f'{k:.3g}'):g}" for k in upper_edges[ticks]])
    ax.set_xlabel("entry" if is_entry else with_unit("band's upper edge", unit))
    return x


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
    ax.set(xlabel=with_unit("scale cut", unit), xlim=(-0.4, len(x) - 0.6))
    return x


def rung_colours(n: int) -> np.ndarray:
    colours: np.ndarray = mpl.colormaps["viridis"](np.linspace(0.85, 0.05, n))
    return colours


def data_uri(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
