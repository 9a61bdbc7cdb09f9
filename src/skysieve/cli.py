"""The command line. Heavy modules are imported inside each command, to keep --help quick."""

import errno
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import skysieve
from skysieve.errors import InputError, RunError

BAD_PATH = {
    *(errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP),
    *(errno.EACCES, errno.EPERM, errno.EROFS),
}
"""The system's errors which mean that the user named the wrong file or folder."""

app = typer.Typer(
    help="Find the scales at which simulations describe your data, and infer from those alone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, typer.Argument(help="The analysis, as a TOML file.")]
RunOut = Annotated[Path, typer.Option(help="A new folder, or an earlier run to resume.")]


def _conclude(results: dict[str, Any], out: Path) -> None:
    from skysieve.report.words import terminal_summary

    print(f"\n{terminal_summary(results)}\nReport: {out / 'report.html'}")


@app.command()
def init(path: Annotated[Path, typer.Argument(help="A new file.")] = Path("analysis.toml")) -> None:
    """Write a commented analysis.toml."""
    from skysieve.examples import template
    from skysieve.store.files import write_new

    write_new({path: template("starter.toml").encode()})
    print(f"Wrote {path}. Edit it, then: skysieve run {path} --out RUN")


@app.command()
def demo(
    out: RunOut, seed: Annotated[int, typer.Option(min=0, help="Of the maps and the training.")] = 0
) -> None:
    """Run the built-in example: lognormal maps, and a sky with baryons that they lack."""
    from skysieve.examples import prepare_demo

    run(prepare_demo(out, seed), out)


@app.command()
def run(config: ConfigFile, out: RunOut) -> None:
    """Train, judge the observations and write the report. A rerun resumes."""
    from skysieve.progress import console

    results = skysieve.run(config, out).results
    if not console.quiet:  # of several processes, the first speaks
        _conclude(results, out)


@app.command()
def apply(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    fields: Annotated[Path, typer.Argument(help="One field or several: .npy, .npz, HDF5, FITS.")],
    out: Annotated[Path, typer.Option(help="A new folder for the report.")],
    parameters: Annotated[Path | None, typer.Option(help="A table of the true values.")] = None,
    together: Annotated[bool, typer.Option("--together", help="They show one universe.")] = False,
    groups: Annotated[Path | None, typer.Option(help="A number for each field's box.")] = None,
) -> None:
    """Use a trained run on new data."""
    _conclude(skysieve.load(run).apply(fields, out, fields.stem, parameters, together, groups), out)


@app.command()
def unblind(run: Annotated[Path, typer.Argument(help="A run with a blind observation.")]) -> None:
    """Reveal the parameters, and record the configuration and the checks as they stand."""
    _conclude(skysieve.unblind(run), run)


@app.command()
def compare(
    runs: Annotated[
        list[str],
        typer.Argument(help="Folders of run or apply. FOLDER:NAME picks one observation."),
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the figure and the table.")],
) -> None:
    """Set several runs or observations side by side, in one corner plot and one table."""
    print(f"{skysieve.compare(runs, out)}\n\nReport: {out / 'report.html'}")


def _assignment(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise InputError(f"--set takes NAME=NUMBER, not {text!r}.") from None


def _wrote(paths: list[Path]) -> None:
    print(f"Wrote {', '.join(map(str, paths))}.")


@app.command()
def mock(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(help="A new file: .fits for a survey, else .npy.")],
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Leave the fiducial.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: the analysis's.")] = None,
    n: Annotated[int, typer.Option(min=1, max=100000, help="How many.")] = 1,
    draws: Annotated[int, typer.Option(min=1, help="Of a survey's noise, for each signal.")] = 1,
    contamination: Annotated[
        str | None,
        typer.Option(metavar="NAME[=STRENGTH]", help="Of a survey. Clean twins go beside them."),
    ] = None,
) -> None:
    """Simulate a mock observation with the analysis's simulator."""
    from skysieve.config.reading import read_config
    from skysieve.examples import write_mock

    point = dict(_assignment(change) for change in changes or ())
    if read_config(config).simulations.kind != "survey":
        if draws > 1 or contamination or n > 10000:
            raise InputError('--draws, --contamination and over 10000 mocks need kind = "survey".')
        write_mock(config, out, point, seed, n)
        return _wrote([out])
    from skysieve.report.sky_files import write_mocks
    from skysieve.survey.systematics import parse_contamination

    fault = None if contamination is None else parse_contamination(contamination)
    return _wrote(write_mocks(skysieve.ForwardModel(config), out, point, seed, n, draws, fault))


@app.command()
def simulate(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(help="A new folder, or an earlier one to complete.")],
    workers: Annotated[
        int | None, typer.Option(min=1, help="Of this machine, in place of [cluster].")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only give the disk needed.")] = False,
) -> None:
    """Store a survey's simulations. A rerun makes only those that are missing."""
    model = skysieve.ForwardModel(config)
    if dry_run:
        model.plan(out)
    else:
        print(f"{out} holds {len(model.simulate(out, workers))} signal maps.")


@app.command()
def maps(config: ConfigFile, out: Annotated[Path, typer.Option(help="A new .fits file.")]) -> None:
    """Turn a survey's [catalogue] into maps, as the mocks are made."""
    from skysieve.report.sky_files import properties_table, write_catalogue_maps

    model = skysieve.ForwardModel(config)
    found, paths = write_catalogue_maps(model, out)
    print(properties_table(model.survey, found))
    _wrote(paths)


def _explain(error: Exception) -> str | None:
    """What to print for a failure. None for a bug, here or in users' code, which needs a trace."""
    if isinstance(error, InputError | RunError | OSError):
        return str(error)
    if isinstance(error, FloatingPointError):
        return f"Training diverged ({error}). Look for extreme values in the fields."
    from torch.cuda import OutOfMemoryError

    if isinstance(error, MemoryError | OutOfMemoryError):
        return "Memory ran out. Lower `batch` under [training] or `workers` under [cluster]."
    return None


def main() -> None:
    """Exit with status 2 for bad input, and 1 for any other failure."""
    try:
        app(prog_name="skysieve")
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        bad_path = isinstance(error, OSError) and error.errno in BAD_PATH
        sys.exit(2 if bad_path or isinstance(error, InputError) else 1)
