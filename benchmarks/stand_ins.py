"""Files with the names and layout of the CAMELS Multifield Dataset. The maps are not CAMELS's."""

import numpy as np

LOW, HIGH = np.array([[0.1, 0.6, 0.25, 0.25, 0.5, 0.5], [0.5, 1.0, 4.0, 4.0, 2.0, 2.0]])
FIDUCIAL = [0.3, 0.8, 1, 1, 1, 1]


def latin_hypercube(suite, n, rng):
    low, high = LOW.copy(), HIGH.copy()
    if suite == "Astrid":
        low[5], high[5] = 0.25, 4.0
    p = (rng.random((n, 6)).argsort(0) + 0.5) / n
    return np.where(np.arange(6) < 2, low + (high - low) * p, low * (high / low) ** p)


def write_set(folder, suite, name, theta, rng, field="Mtot", pixels=16, slope=-1.0):
    """Lognormal maps whose mean follows Omega_m, and whose contrast follows sigma_8."""
    folder.mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / f"params_{name}_{suite}.txt", theta, fmt="%.5f")
    axis = np.fft.fftfreq(pixels, 1 / pixels)
    transfer = np.maximum(np.hypot(axis[:, None], axis), 1) ** slope
    transfer /= np.sqrt(np.mean(transfer**2))
    path, shape = folder / f"Maps_{field}_{suite}_{name}_z=0.00.npy", (15, pixels, pixels)
    maps = np.lib.format.open_memmap(path, "w+", "<f4", (15 * len(theta), *shape[1:]))
    for i, (Omega_m, sigma_8, *_) in enumerate(theta):
        y = np.fft.ifft2(np.fft.fft2(rng.standard_normal(shape)) * transfer).real
        density = 1.4e12 * Omega_m * np.exp(sigma_8 * y - sigma_8**2 / 2)
        maps[15 * i : 15 * i + 15] = density * (y > 1) if field == "Mstar" else density
    maps.flush()
    return path
