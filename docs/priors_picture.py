"""Draws the built-in prior beside real baryons: python docs/priors_picture.py CAMELS_FOLDER

The folder holds `hydro_vs_dmo_pk` (Foreman et al. 2020) and `camels_matter_pk`.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from skysieve.geometry import Box, Vector
from skysieve.report.style import BLUE, ORANGE, house_style, panels
from skysieve.systematics.amplitudes import Amplitude
from skysieve.systematics.operators import built_in, onset

PAIRS = {
    "Illustris": ("Illustris-1_", "Illustris-1-Dark"),
    "BAHAMAS, high AGN": ("Bahamas_hiAGN", "Bahamas_DM2"),
    "BAHAMAS": ("Bahamas_delta", "Bahamas_DM2"),
    "TNG300": ("TNG300", "TNG_DM300"),
    "EAGLE": ("Eagle100", "Eagle_DM100"),
}
folder, rng = Path(sys.argv[1]), np.random.default_rng(0)


def draw_prior(ax, geometry, title):
    k, operator = np.geomspace(*geometry.scale_range, 60), built_in(geometry)["power"]
    prior = Amplitude("power", "built-in", [0], "", operator.width, operator.form)
    shapes = np.array([onset(geometry, torch.tensor(k), level) for level in rng.random(8000)])
    ratios = np.exp(prior.at(rng.standard_normal((len(shapes), 1))) * shapes)
    for share in (0.68, 0.95, 0.997):
        ends = np.quantile(ratios, [(1 - share) / 2, (1 + share) / 2], axis=0)
        label = "the prior: 68, 95 and 99.7%" if share == 0.68 else None
        ax.fill_between(k, *ends, color=BLUE, alpha=0.15, linewidth=0, label=label)
    ax.set_xscale("log")
    ax.set_xticks(ticks := [0.2, 0.5, 1, 2, 5, 10], [f"{tick:g}" for tick in ticks])
    ax.minorticks_off()
    ax.set(xlim=k[[0, -1]], ylim=(0.35, 1.3), title=title)
    ax.set(xlabel="k [h/Mpc]", ylabel="P(k) with baryons over P(k) without")


def spectrum(start):
    return np.loadtxt(next((folder / "hydro_vs_dmo_pk").glob(f"{start}*")))[:, :2].T


with house_style():
    figure, (maps, vectors) = panels(2, 2, 4.8, 3.6)
    draw_prior(maps, Box(256, 100.0), "maps of 256 pixels and 100 Mpc/h")
    for name, pair in PAIRS.items():
        (k, hydro), dark = map(spectrum, pair)
        maps.plot(k, hydro / np.interp(k, *dark), linewidth=1.2, label=name)
    files = (
        folder / "camels_matter_pk" / f"combined_data_{n}.npy" for n in ("k", "pk", "pk_low_fid")
    )
    k, hydro, dark = map(np.load, files)
    draw_prior(vectors, Vector(len(k), k), "power spectra as vectors")
    lines = vectors.plot(k, np.quantile(hydro / dark, [0.05, 0.5, 0.95], axis=0).T, color=ORANGE)
    lines[0].set_label("CAMELS: 5, 50 and 95%")
    for ax in (maps, vectors):
        ax.legend(fontsize=8, loc="lower left")
    figure.savefig(Path(__file__).with_name("priors.png"), dpi=100)
