"""The built-in example, the starting configuration, and mock observations."""

import math
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from skysieve.config.reading import read_config
from skysieve.errors import InputError
from skysieve.recipes.job import open_source
from skysieve.simulations.lognormal import FIDUCIAL
from skysieve.simulations.simulators import LognormalSource
from skysieve.store.files import atomic, check_disk, npy_header, refuse_existing, write_bytes
from skysieve.store.run_folder import RunFolder

DEMO_SKIES = {"faithful": 0.0, "baryons": 2.5}
"""The strength of baryons in the demo's two skies. 2.5 is close to Illustris."""

DEMO_TWINS = 48


def template(name: str) -> str:
    return (files("skysieve") / "templates" / name).read_text(encoding="utf-8")


def write_mock(
    config: Path, out: Path, changes: Mapping[str, float], seed: int | None = None, n: int = 1
) -> None:
    """Simulate `n` fields at the fiducial point, with `changes`, into the new `.npy` file `out`."""
    settings = read_config(config)
    source = open_source(settings, config.parent)
    if not isinstance(source, LognormalSource):
        raise InputError(
            f'Mocks need a simulator, such as kind = "lognormal", and {config} has none.'
        )
    if out.suffix.lower() != ".npy":
        raise InputError(f"A mock is written as a .npy file, not as {out}.")
    maps = source.mock(changes, settings.seed if seed is None else seed, n)
    refuse_existing([out])
    shape = (n, *source.first.shape[1:])
    check_disk(out, 4 * math.prod(shape))
    with atomic(out) as scratch, scratch.open("wb") as file:
        file.write(npy_header(shape, "<f4"))
        file.writelines(x.astype("<f4").tobytes() for x in maps)


def prepare_demo(out: Path, seed: int) -> Path:
    """Put the demo's skies and mocks in `out`/inputs, and return its configuration's path."""
    folder, config = RunFolder(out), out / "inputs" / "analysis.toml"
    text = template("demo.toml").replace("seed = 0", f"seed = {seed}").encode()
    in_use = (out / "stages").exists() or config.exists()
    if in_use and not (config.is_file() and config.read_bytes() == text):
        raise InputError(
            f"{out} holds another analysis than this demo. Nothing was changed: "
            "choose another folder."
        )
    with folder.locked():
        write_bytes(config, text)
        truth = [" ".join(FIDUCIAL), " ".join(map(str, FIDUCIAL.values())), ""]
        write_bytes(config.with_name("truth.txt"), "\n".join(truth).encode())
        for name, baryons in DEMO_SKIES.items():
            if not (sky := config.with_name(f"{name}.npy")).exists():
                write_mock(config, sky, {"baryons": baryons})
            if not (mocks := config.with_name(f"{name}_mocks.npy")).exists():
                # Another seed, so that the search for a cut never meets the skies.
                write_mock(config, mocks, {"baryons": baryons}, seed + 1, DEMO_TWINS)
    return config
