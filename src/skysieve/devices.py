"""Choice of the device, and operations that depend on it.

Fields, the geometry and every network are on the run's device. Cuts, summaries and parameters are
on the host. So are the samplers' random numbers, so that a seed gives the same draws on any device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.errors import InputError

T = TypeVar("T")
HOST = torch.device("cpu")


def _disable_tf32() -> None:
    """Turn off TF32, whose ten-bit mantissa would make a GPU's results differ from a CPU's."""
    torch.set_float32_matmul_precision("highest")
    # Reading allow_tf32 raises unless it agrees with fp32_precision, so both are set.
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"


def choose(name: str = "auto") -> torch.device:
    """The device called `name`. "auto" is a CUDA GPU if there is one, and otherwise the CPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f'The device must be "auto", "cpu" or "cuda", not {name!r}.')
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError(
            'device = "cuda", but torch finds no GPU. Use "auto", or install its build.'
        )
    if name == "cpu" or not torch.cuda.is_available():
        return HOST
    _disable_tf32()
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda", torch.cuda.current_device())


def move(thing: T, device: torch.device) -> T:
    """Move the tensors and modules within `thing` to `device`.

    It searches lists, tuples and dicts, which it rebuilds, and the attributes of instances of
    skysieve's classes and their subclasses, which it changes in place.
    """
    seen: set[int] = set()

    def moved(x: Any) -> Any:
        if isinstance(x, Tensor | nn.Module):
            return x.to(device)
        if isinstance(x, torch.device):
            return device
        if type(x) in (list, tuple):
            return type(x)(map(moved, x))
        if isinstance(x, dict):
            return {key: moved(value) for key, value in x.items()}
        ours = any(base.__module__.startswith("skysieve.") for base in type(x).__mro__)
        if ours and id(x) not in seen:
            seen.add(id(x))
            vars(x).update(moved(vars(x)))
        return x

    result: T = moved(thing)
    return result


def beside(module: nn.Module, *values: Tensor) -> list[Tensor]:
    """`values` on the device of the module's weights."""
    device = next(module.parameters()).device
    return [x.to(device) for x in values]


def like(x: Tensor, values: np.ndarray) -> Tensor:
    """`values` as a tensor of their own dtype, on the device of `x`."""
    return torch.from_numpy(values).to(x.device)


def sort(x: Tensor) -> Tensor:
    """Sort along the last axis. On the host this uses NumPy, which is ten times as fast."""
    return torch.from_numpy(np.sort(x.numpy())) if x.is_cpu else x.sort().values


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[..., index]. On the host this uses NumPy, which is faster."""
    if x.is_cpu:
        return torch.from_numpy(x.numpy().take(index.numpy(), -1))
    return x.index_select(-1, index)


def normal(x: Tensor, seed: int) -> Tensor:
    """Unit white noise shaped as `x`, drawn on its device. A GPU's differs from a CPU's."""
    generator = torch.Generator(x.device).manual_seed(seed)
    return x.new_empty(x.shape).normal_(generator=generator)


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` has bfloat16 in hardware. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == HOST and torch.cpu.get_capabilities().get("avx512_bf16", False)


@contextmanager
def tensor_cores(wanted: bool) -> Iterator[None]:
    """Let a GPU multiply float32 matrices in TF32, or forbid it, and then restore the setting."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if wanted else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "none"  # it follows torch.backends.fp32_precision again
        if matmul.fp32_precision != before:
            matmul.fp32_precision = before
