"""Put your own torch network in the place of the built-in one.

python examples/own_network.py [OUT]
"""

import sys
from pathlib import Path

from own_simulator import counts, show, write_config
from torch import nn

import skysieve


def network():
    """From cut, preprocessed fields (n, channels, 32, 32) to features (n, 32)."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2, padding_mode="circular"),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, padding_mode="circular"),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own_network")
    skysieve.run(write_config(folder), out=folder / "run", simulator=counts, network=network)
    # The run holds the weights, but not the code.
    show(skysieve.load(folder / "run", network=network))
