"""Add your own statistics, here counts of peaks, to the posterior and the verdict.

python examples/own_statistics.py [OUT]
"""

import sys
from pathlib import Path

import numpy as np
from own_simulator import counts, show, write_config
from scipy.ndimage import maximum_filter

import skysieve


def peaks(field):
    """From one raw field (channels, 32, 32), already cut: its local maxima above four heights."""
    x = field[0]
    heights = (x[x == maximum_filter(x, 3, mode="wrap")] - x.mean()) / x.std()
    return [np.sum(heights > nu) for nu in (0, 1, 2, 3)]


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own_statistics")
    skysieve.run(write_config(folder), out=folder / "run", simulator=counts, statistics=peaks)
    # Code is never stored in a run, so it is given again.
    show(skysieve.load(folder / "run", statistics=peaks))
