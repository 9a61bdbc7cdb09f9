"""Small surveys, and stand-ins for the files that real ones come in."""

import h5py
import healpy as hp
import numpy as np
from astropy.cosmology import FlatwCDM

import skysieve

DES = 'survey = "des-y3"\n'
QUICK = '[simulations.shells]\nspectrum = "eisenstein_hu"\nn = 3\n'
SPARSE = """
[simulations.sources]
per_arcmin2 = [0.02, 0.02, 0.02, 0.02]
sigma_e = [0.01, 0.01, 0.02, 0.02]
[simulations.lenses]
per_arcmin2 = [0.004, 0.004, 0.004, 0.004]
"""
"""Few enough galaxies to write out, with shapes so round that their shear still shows."""


def configure(folder, settings=DES + QUICK, nside=32):
    folder.mkdir(exist_ok=True)
    path = folder / "survey.toml"
    path.write_text(f'[simulations]\nkind = "survey"\nnside = {nside}\n{settings}')
    return path


def model_of(folder, settings=DES + QUICK, nside=32):
    return skysieve.ForwardModel(configure(folder, settings, nside))


SHELL_Z = np.append(np.linspace(0, 1.5, 16), [2.0, 2.6, 3.5])
SHELL_INFO = [("shell_name", "U32"), ("shell_id", "i4")] + [
    (name, "f4") for name in ("lower_z", "upper_z", "lower_com", "upper_com", "shell_com")
]
FLOATS = ("bary_Mc", "bary_nu", "H0", "Ob", "Om", "m_nu", "ns", "s8", "w0")
PARAMETERS = [(name, "<f8") for name in FLOATS] + [
    ("sobol_index", "<i4"),
    ("path_par", "S128"),
    ("box_size_Mpc_over_h", "<f8"),
    ("n_particles", "<i8"),
]
GRID = {"grid/cosmo_000007": (7, 0.35, 0.7, -1.3), "grid/cosmo_114996": (114996, 0.2, 1.0, -0.8)}
FIDUCIAL = {"fiducial/cosmo_fiducial": (-999, 0.26, 0.84, -1.0)}
BENCHMARKS = {
    f"benchmarks/{name}": (-999, 0.26, 0.84, -1.0)
    for name in ("fiducial_bench", "redshift_resolution")
}
BOX, SIDE = 900.0, 832


def distances(z, Omega_m, w):
    """In Mpc/h, by astropy."""
    return FlatwCDM(H0=100, Om0=Omega_m, w0=w).comoving_distance(z).value


def shell_info(Omega_m, w):
    chi, table = distances(SHELL_Z, Omega_m, w), np.zeros(len(SHELL_Z) - 1, SHELL_INFO)
    table["shell_id"], table["lower_z"], table["upper_z"] = (
        range(len(table)),
        SHELL_Z[:-1],
        SHELL_Z[1:],
    )
    table["lower_com"], table["upper_com"], table["shell_com"] = (
        chi[:-1],
        chi[1:],
        (chi[1:] + chi[:-1]) / 2,
    )
    return table


def particle_counts(delta, chi):
    """From contrasts (n_shells, npix), and the distances (n_shells + 1,) of the shells' edges."""
    volumes = 4 * np.pi / 3 * np.diff(chi.astype(float) ** 3)[:, None] / delta.shape[1]
    return ((SIDE / BOX) ** 3 * volumes * (1 + delta)).astype("f4")


def contrasts(nside, run):
    delta = np.random.default_rng(run).uniform(-0.5, 0.5, (len(SHELL_Z) - 1, hp.nside2npix(nside)))
    return delta - delta.mean(1, keepdims=True)


def write_metainfo(root):
    root.mkdir(exist_ok=True)
    with h5py.File(root / "CosmoGridV1_metainfo.h5", "w") as file:
        for name, entries in {"grid": GRID, "fiducial": FIDUCIAL, "benchmark": BENCHMARKS}.items():
            rows = [
                (
                    6.6e13,
                    0,
                    67.36,
                    0.0493,
                    Om,
                    0.02,
                    0.9649,
                    s8,
                    w,
                    index,
                    f"CosmoGrid/raw/{path}/",
                    BOX,
                    SIDE**3,
                )
                for path, (index, Om, s8, w) in entries.items()
            ]
            file[f"parameters/{name}"] = np.array(rows, PARAMETERS)
            for path, (_, Om, _, w) in entries.items():
                table = shell_info(Om, w)
                file[f"shell_info/CosmoGrid/raw/{path}"] = table[list(table.dtype.names[1:])]


def write_cosmogrid(root, form="npz", nside=32, runs=3, cosmologies=GRID | FIDUCIAL | BENCHMARKS):
    """Baryons lower every contrast by a tenth in version 1.1, and by a fifth in version 1.0."""
    tree, factor = ("processed/v11/CosmoGrid/bary", 0.9) if form == "v11" else ("raw", 0.8)
    write_metainfo(root)
    for path, (_, Omega_m, _, w) in cosmologies.items():
        table, chi = shell_info(Omega_m, w), distances(SHELL_Z, Omega_m, w)
        for run in range(runs):
            (folder := root / tree / path / f"run_{run}").mkdir(parents=True)
            dark, baryons = (particle_counts(f * contrasts(nside, run), chi) for f in (1, factor))
            if "redshift_resolution" in path and form != "v11":
                with h5py.File(folder / "compressed_shells.h5", "w") as file:
                    file["shell_info"] = table[list(table.dtype.names[1:])]
                    for i, counts in enumerate(dark):
                        file[f"shells/{i:03d}"] = counts
            elif form == "v11":
                with h5py.File(folder / "baryonified_shells_v11.h5", "w") as file:
                    for i, counts in enumerate(dark):
                        file[f"nobaryon_shells/shell{i:03d}"] = counts
                        file[f"diff_shell_inds/shell{i:03d}"] = np.arange(len(counts), dtype="u4")
                        file[f"diff_shell_vals/shell{i:03d}"] = baryons[i] - counts
            else:
                order = (
                    np.random.default_rng(run).permutation(len(table))
                    if form == "shuffled"
                    else slice(None)
                )
                info = (
                    {"shell_infos": table[None, order]}
                    if form == "shuffled"
                    else {"shell_info": table}
                )
                kind = ">f8" if form == "shuffled" else "<f4"
                np.savez_compressed(
                    folder / "compressed_shells.npz", shells=dark[order].astype(kind), **info
                )
                np.savez(
                    folder / "baryonified_shells.npz", shells=baryons[order].astype(kind), **info
                )


def write_gower_street(root, nside=32, Omega_m=0.3, w=-1.4, depth=99):
    z, steps = SHELL_Z, len(SHELL_Z) - 1
    counts = particle_counts(contrasts(nside, 0), distances(z, Omega_m, w))
    for number in (1, 2):
        (folder := root / f"sim{number:05d}").mkdir(parents=True)
        (folder / "control.par").write_text(
            f'achOutName = "run"\ndBoxSize = {BOX}  # Mpc/h\nnGrid    = {SIDE}\n'
        )
        rows = [[steps - i, z[i + 1], z[i], *np.ones(9)] for i in reversed(range(steps))]
        np.savetxt(folder / "z_values.txt", rows, delimiter=",", header="Step,z_far,z_near,...")
        for i, shell in enumerate(counts):
            np.save(
                folder / f"run.{steps - i:05d}.{'lightcone' if i < depth else 'incomplete'}.npy",
                shell,
            )
    table = "simulation,Omega_m,sigma_8,w,Omega_b,h,n_s,m_nu\n"
    (root / "runs.csv").write_text(
        table + "".join(f"{i},{Omega_m},0.8,{w},0.049,0.68,0.96,{0.06 * i}\n" for i in (1, 2, 3))
    )
