"""Random streams, each derived from (seed, stage, index) and from nothing else."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def stream(seed: int, stage: str, index: int = 0) -> np.random.Generator:
    """The generator of one simulation or training step, whatever ran before it."""
    key = (zlib.crc32(stage.encode()), index)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


@contextmanager
def seeded_torch(seed: int, stage: str) -> Iterator[None]:
    """Seed torch's global generator, which initialises layers, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(stream(seed, stage).integers(2**63)))
        yield
