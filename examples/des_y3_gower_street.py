"""DES Y3's observed lensing summaries, on their Gower Street mocks (Jeffrey et al. 2024).

    python examples/des_y3_gower_street.py FOLDER [OUT]

FOLDER holds desy3_gowerstreet_summaries.npz: see "DES Y3's lensing" in the manual.
"""

import sys
from pathlib import Path

import numpy as np

import skysieve
from skysieve import figures

PUBLISHED = "Omega_m = 0.283 +0.020 -0.027, S_8 = 0.804 +0.025 -0.017, w < -0.80 (68%)"
LCDM = {"w": {"fixed": -1.0}}


def main(folder: Path, out: Path) -> None:
    data = np.load(folder / "desy3_gowerstreet_summaries.npz")
    table = dict(zip(["Omega_m", "S_8", "w"], data["params"].T, strict=True))
    config = {
        "simulations": {
            "kind": "arrays",
            "fields": data["summaries"],
            "parameters": table,
            "groups": data["group"],
        },
        "geometry": {"kind": "vector"},
        "priors": {
            "Omega_m": {"uniform": [0.16, 0.52]},
            "S_8": {"uniform": [0.45, 1.0]},
            "w": {"normal": [-1.0, 1 / 3], "limits": [-1.0, -1 / 3]},
        },
        "derived": {"sigma_8": "S_8 / (Omega_m / 0.3)**0.5"},
        "validation": {"plane": ["Omega_m", "S_8"]},
        "observations": {"DES Y3": {"fields": data["observed"]}},
    }
    analysis, sky = skysieve.run(config, out), data["observed"]
    print(analysis, analysis.check(sky), sep="\n")
    posteriors = {"wCDM": analysis.posterior(sky), "LCDM": analysis.posterior(sky, priors=LCDM)}
    for title, posterior in posteriors.items():
        print(title, posterior.summary(), sep="\n")
    print(f"Published, for wCDM: {PUBLISHED}")
    print(analysis.bayes_factor(sky, fixed={"w": -1.0}))
    figures.corner_plot(posteriors).savefig(out.with_name(f"{out.name}_models.pdf"))
    print(f"Report: {out / 'report.html'}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path([*sys.argv[2:], "runs/des_y3"][0]))
