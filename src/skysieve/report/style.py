"""The colours, layout and axes that all figures share."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, ParamSpec

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser

from skysieve.inference.chains import latex, quiet_getdist
from skysieve.progress import printable

P = ParamSpec("P")
BLUE, ORANGE, RED, GREEN, GREY = "#1f6fb2", "#d9822b", "#b3261e", "#2e7d4f", "#777777"
QUOTED, UNTRUSTED, AS_THEY_ARE, ALONE, SPECTRA = BLUE, RED, GREY, "#8e5fa8", ORANGE
"""A posterior's colour says what it is: the result, not to be quoted, without systematics, without
other experiments, or from the spectra alone."""

OTHERS = ("#17a2b0", "#8c564b", "#d16ba5", "#b5a722", GREEN, "#444444", "#7fb8e6", "#c9a27e")
"""For sets that have none of those roles, such as probes."""

_LABELS: ContextVar[Mapping[str, str] | None] = ContextVar("labels", default=None)

SETTINGS: Any = {
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@contextmanager
def house_style(labels: Mapping[str, str] | None = None) -> Iterator[None]:
    """Our settings, whatever the user's, and the LaTeX `labels` that they gave to parameters."""
    before = _LABELS.set(labels or _LABELS.get())
    try:
        with (
            matplotlib.style.context(["default", SETTINGS]),
            warnings.catch_warnings(),
            quiet_getdist(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            yield
    finally:
        _LABELS.reset(before)


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Decorates a figure that users also draw outside the report, to apply `house_style`."""
    return house_style()(draw)


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """`count` axes in rows of at most `columns`, each `width` x `height` inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(width * columns, 4), height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def legend_above(figure: Figure, colours: Mapping[str, str], columns: int = 3) -> None:
    """One legend for all the panels, from each label's colour."""
    lines = [Line2D([], [], color=colour, linewidth=3) for colour in colours.values()]
    figure.legend(lines, list(colours), loc="outside upper center", ncols=columns, fontsize=8)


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
    """Users' text, which stays text whatever dollar signs it holds."""
    name = printable(name)
    return (name if len(name) <= most else name[: most - 1] + "\N{HORIZONTAL ELLIPSIS}").replace(
        "$", r"\$"
    )


@lru_cache(256)
def _can_draw(label: str) -> bool:
    with suppress(ValueError, RecursionError):
        return "$" not in label and bool(MathTextParser("path").parse(f"${label}$"))
    return False


def symbol(name: str) -> str:
    """A parameter's label in LaTeX, or its name where matplotlib cannot draw that."""
    guess = latex(name) if re.fullmatch(r"[A-Za-z]\w{0,27}", name, re.ASCII) else ""
    label = (_LABELS.get() or {}).get(name, guess)
    return f"${label}$" if label and _can_draw(label) else short(name)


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


def saved(figure: Figure) -> dict[str, bytes]:
    """As "png" and "pdf". Neither has a date, so a rerun gives the same bytes."""
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    figure.set_layout_engine("none")  # it is laid out now, and that is half the work
    figure.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
