"""Random streams, each derived from (seed, stage, index) and from nothing else."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from skysieve.devices import HOST


def stream(seed: int, stage: str, index: int = 0) -> np.random.Generator:
    """The generator of one simulation or training step, whatever ran before it."""
    key = (zlib.crc32(stage.encode()), index)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


@contextmanager
def torch_seed(seed: int, device: torch.device = HOST) -> Iterator[None]:
    """Seed torch's global generator on `device`, and restore it afterwards."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


def seeded_torch(seed: int, stage: str) -> AbstractContextManager[None]:
    """A context in which the layers that `stage` builds get reproducible initial weights."""
    return torch_seed(int(stream(seed, stage).integers(2**63)))
