"""Do IllustrisTNG's gas profiles describe SIMBA's, and down to which radius?

    python examples/camels_gas_profiles.py FOLDER [--out runs/gas_profiles]

FOLDER holds profiles_{IllustrisTNG,SIMBA}_LH_z0.54.npz: the stacked profiles of the CAMELS LH sets
from Moser et al.'s emu_CAMELS, with the arrays `params`, `m115_r_Mpc` and `m115_rho_mean`
(haloes of 10^11.5 to 10^12 Msun).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

import skysieve

RADII = 14  # SIMBA's profiles stop one radius short of IllustrisTNG's
TRAINED_ON = 800

CONFIG = """\
[simulations]
kind = "arrays"
fields = "tng.npy"
parameters = "tng.txt"

[geometry]
kind = "vector"
entry_scales = "inverse_radii.txt"   # 1 / r in 1/Mpc, so that larger is finer

[priors]
Omega_m = { uniform = [0.1, 0.5] }
sigma_8 = { uniform = [0.6, 1.0] }
A_SN1 = { log_uniform = [0.25, 4.0] }
A_SN2 = { log_uniform = [0.5, 2.0] }

[observations]
simba = { fields = "simba.npy", parameters = "simba.txt" }
held_out_tng = { fields = "held_out_tng.npy", parameters = "held_out_tng.txt" }
"""


def write_inputs(data, inputs):
    tng = np.load(data / "profiles_IllustrisTNG_LH_z0.54.npz")
    simba = np.load(data / "profiles_SIMBA_LH_z0.54.npz")
    inputs.mkdir(parents=True)
    for name, suite, rows in [
        ("tng", tng, slice(TRAINED_ON)),
        ("held_out_tng", tng, slice(TRAINED_ON, None)),
        ("simba", simba, slice(None)),
    ]:
        np.save(inputs / f"{name}.npy", suite["m115_rho_mean"][rows, :RADII])
        header = "Omega_m sigma_8 A_SN1 A_AGN1 A_SN2 A_AGN2"
        np.savetxt(inputs / f"{name}.txt", suite["params"][rows], header=header)
    np.savetxt(inputs / "inverse_radii.txt", 1 / tng["m115_r_Mpc"][0, :RADII])
    (inputs / "analysis.toml").write_text(CONFIG)


def auroc(faithful, other):
    """The chance that `other` gets the lower p-value, with ties counted as half."""
    return float(mannwhitneyu(faithful, other).statistic / (len(faithful) * len(other)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/gas_profiles"))
    arguments = parser.parse_args()
    inputs = arguments.out / "inputs"
    if not inputs.exists():
        write_inputs(arguments.data, inputs)

    analysis = skysieve.run(inputs / "analysis.toml", out=arguments.out / "run")
    tng, simba = (analysis.check(inputs / f"{name}.npy") for name in ("held_out_tng", "simba"))

    print("\nradii kept [Mpc]   AUROC   SIMBA rejected   IllustrisTNG rejected")
    for scale, ours, theirs in zip(tng.scales, tng.p_values.T, simba.p_values.T, strict=True):
        kept = f"r >= {1 / scale:.2g}" if np.isfinite(scale) else "all"
        rejected = np.mean(theirs <= 0.05), np.mean(ours <= 0.05)
        print(f"{kept:<18} {auroc(ours, theirs):5.2f} {rejected[0]:16.0%} {rejected[1]:23.0%}")
    print(f"\nReport: {analysis.path / 'report.html'}")
    figures = {
        "auroc": auroc(tng.p_value, simba.p_value),
        "auroc_at_largest_radii": auroc(tng.p_values[:, 0], simba.p_values[:, 0]),
        "false_alarms": 1 - tng.passes.mean(),
        "detections": 1 - simba.passes.mean(),
        "coverage_passes": analysis.results["coverage"]["passes"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
