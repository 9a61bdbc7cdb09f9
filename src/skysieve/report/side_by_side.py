"""Several results in one corner plot and one table.

They are read from what each run has published, so a blinded one shows nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from skysieve.errors import InputError, suggest
from skysieve.inference.chains import latex, word_for
from skysieve.inference.constraints import Constraint, latex_table
from skysieve.inference.posterior import DRAWS, Posterior
from skysieve.io.chains import read_chain
from skysieve.progress import text_table
from skysieve.report.observation_figures import corner
from skysieve.report.outputs import REPORT, RESULTS
from skysieve.report.page import embedded, template
from skysieve.report.style import ALONE, OTHERS, QUOTED, UNTRUSTED, house_style, short
from skysieve.store.files import key_of, read_json
from skysieve.store.folder import OutputFolder

COLOURS = (QUOTED, *OTHERS[1:], ALONE, OTHERS[0])
DOUBTED = "NOT trusted"


def _corner(
    columns: Mapping[str, Mapping[str, np.ndarray]],
    names: Sequence[str],
    labels: Mapping[str, str],
    truth: Mapping[str, float] | None = None,
) -> Figure:
    if len(columns) > len(COLOURS):
        raise InputError(
            f"A corner plot takes {len(COLOURS)} posteriors at most, not {len(columns)}."
        )
    sets: list[tuple[str, np.ndarray, str, bool]] = []
    for (title, own), colour in zip(columns.items(), COLOURS, strict=False):
        absent = np.nan * next(iter(own.values()))
        samples = np.column_stack([own.get(name, absent) for name in names])
        is_doubted = title.startswith(DOUBTED)
        look = (UNTRUSTED, False) if is_doubted else (colour, len(sets) < 3)
        sets.append((" " + short(title, 40), samples, *look))
    with house_style(labels):
        return corner(
            sets, names, np.array([truth.get(name, np.nan) for name in names]) if truth else None
        )


def _varying(columns: Mapping[str, Mapping[str, np.ndarray]]) -> list[str]:
    return list({n: 0 for own in columns.values() for n, x in own.items() if np.ptp(x) > 0})


def corner_plot(
    posteriors: Mapping[str, Posterior],
    names: Sequence[str] | None = None,
    truth: Mapping[str, float] | None = None,
) -> Figure:
    """A corner plot of one observation's `posteriors`, or of several observations', by title.

    Args:
        posteriors: Each from `Analysis.posterior`, for one field or for fields together.
        names: The parameters to show. By default, all that are free in any of them.
        truth: Values to mark, by name.
    """
    columns, labels = {}, dict[str, str]()
    for title, posterior in posteriors.items():
        if len(posterior) > 1:
            raise InputError(f"{title!r} holds {len(posterior)} posteriors. Give each by itself.")
        samples, labels = (
            posterior.sample(DRAWS, 0, derived=True)[0],
            posterior.prior.labels | labels,
        )
        title = title if posterior.trusted[0] else f"{DOUBTED}: {title}"
        columns[title] = dict(zip(posterior.prior.shown, samples.T, strict=True))
    known = _varying(columns)
    for name in (name for name in names or () if name not in known):
        raise InputError(f"{name!r} is not a free parameter of these. {suggest(name, known)}")
    return _corner(columns, names or known, labels, truth)


@dataclass(frozen=True)
class _Published:
    """One observation of one run. Without constraints, it has no `columns` and no `quotes`."""

    folder: Path
    name: str
    found: Mapping[str, Any]
    labels: Mapping[str, str]
    columns: dict[str, np.ndarray]
    quotes: dict[str, Constraint]

    @property
    def status(self) -> str:
        if not self.columns:
            return "blinded" if self.found["blind"] else "no constraints"
        return f"{DOUBTED}: {self.found['doubt']}" if self.found.get("doubt") else "trusted"


def _published(folder: Path, results: Mapping[str, Any], name: str) -> _Published:
    found, labels = results["observations"][name], results.get("labels", {})
    if found["blind"] or not found["chains"]:
        return _Published(folder, name, found, labels, {}, {})
    if not (root := folder / found["chains"][0]).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder / RESULTS} names a chain outside its folder.")
    chain, stated = read_chain(root, 0.0)[0], found["constraints"]
    columns = {name: chain[word_for(name)] for name in stated if word_for(name) in chain}
    if not all("latex" in one for one in stated.values()):
        raise InputError(f"{folder} is from an earlier release. Run or apply it again.")
    quotes = {name: Constraint(one["kind"], one["latex"]) for name, one in stated.items()}
    return _Published(folder, name, found, labels, columns, quotes)


def _open(location: str | Path) -> list[_Published]:
    """Every observation with one result in a folder, or the one that "FOLDER:NAME" picks."""
    folder, wanted = Path(location), ""
    if not folder.exists() and ":" in str(location):
        place, _, wanted = str(location).partition(":")
        folder = Path(place)
    if not (folder / RESULTS).is_file():
        raise InputError(
            f"{folder} has no {RESULTS}. Give the folder of a `run`, or of an `apply`."
        )
    results = read_json(folder / RESULTS)
    single = [
        n for n, found in results["observations"].items() if isinstance(found["passes"], bool)
    ]
    if wanted and wanted not in single:
        raise InputError(
            f"{folder} has no single observation {wanted!r}. {suggest(wanted, single)}"
        )
    if not single:
        raise InputError(f"{folder} has no observation of one field, or of fields together.")
    return [_published(folder.resolve(), results, n) for n in ([wanted] if wanted else single)]


def compare(runs: Sequence[str | Path], out: str | Path) -> str:
    """Set the results of several runs or observations side by side.

    Args:
        runs: Folders of `run` or `apply`. "FOLDER:NAME" picks one observation of a folder.
        out: A new folder, for report.html, corner.pdf and table.tex.

    Returns:
        The table, as text.
    """
    if isinstance(runs, str | Path) or not runs:
        raise InputError("Give a list of the folders to compare.")
    each = [*{(one.folder, one.name): one for location in runs for one in _open(location)}.values()]
    titles = [f"{one.folder.name}: {one.name}" for one in each]
    titles = titles if len(set(titles)) == len(titles) else [f"{o.folder}: {o.name}" for o in each]
    names = list({name: 0 for one in each for name in one.quotes})
    labels = {name: latex(word_for(name)) for name in names}
    for one in reversed(each):
        labels |= one.labels
    rows = [["", *titles], *([n, *(str(one.quotes.get(n, "")) for one in each)] for n in names)]
    rows.append(["cut", *(one.found["cut_name"] or "none" for one in each)])
    rows.append(["verdict's p", *(f"{one.found['p_value']:.2g}" for one in each)])
    if any(one.found.get("tensions") for one in each):
        rows.append(["combined with", *(", ".join(one.found.get("tensions", ())) for one in each)])
    rows.append(["status", *(one.status for one in each)])
    marked = [
        t if one.status == "trusted" else f"{one.status.partition(':')[0]}: {t}"
        for t, one in zip(titles, each, strict=True)
    ]
    cells = [
        (labels[n], [one.quotes[n].latex if n in one.quotes else "" for one in each]) for n in names
    ]
    files, image = {"table.tex": latex_table([f"{t}, 68%" for t in marked], cells).encode()}, None
    if columns := {t: one.columns for t, one in zip(marked, each, strict=True) if one.columns}:
        with house_style():
            image = embedded(_corner(columns, _varying(columns), labels), "corner.pdf", files)
    files[REPORT] = template("side_by_side").render(rows=rows, image=image).encode()
    with ComparisonFolder(Path(out)).locked() as folder:
        folder.claim(key_of([[str(one.folder), one.name] for one in each]))
        folder.publish(files)
    return text_table(rows)


class ComparisonFolder(OutputFolder):
    kind = "compare"
