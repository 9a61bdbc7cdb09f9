"""The one training loop: AdamW, averaged weights, early stopping, and exact resumption."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.progress import track
from skysieve.store.files import read_tensors, write_tensors
from skysieve.streams import stream
from skysieve.training.team import ALONE, Team

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Schedule:
    """At most `steps` steps, validated every `interval`.

    Training stops when the validation loss has not fallen by `gain` for `patience` validations,
    nor for half as many as came before.
    """

    steps: int
    learning_rate: float
    weight_decay: float = 0.01
    interval: int = 50
    patience: int = 8
    gain: float = 0.002
    betas: tuple[float, float] = (0.9, 0.99)
    max_gradient: float = 5.0
    averaging: bool = True
    decay_biases: bool = False

    def exhausted(self, losses: list[float]) -> bool:
        last = 0
        for i, loss in enumerate(losses):
            if loss < losses[last] - self.gain:
                last = i
        return len(losses) - 1 - last >= max(self.patience, last / 2)

    def rate(self, step: int) -> float:
        """The learning rate's multiplier: a short warm-up, then half a cosine."""
        warm = min(1.0, (step + 1) / min(50, 0.03 * self.steps))
        return warm * (1 + math.cos(math.pi * step / self.steps)) / 2


@dataclass(frozen=True)
class Epochs(Schedule):
    """AdamW as PyTorch gives it, run to the end. The rate falls to 1e-6, once each `interval`."""

    betas: tuple[float, float] = (0.9, 0.999)
    max_gradient: float = math.inf
    averaging: bool = False
    decay_biases: bool = True

    def exhausted(self, losses: list[float]) -> bool:
        return False

    def rate(self, step: int) -> float:
        floor, progress = 1e-6 / self.learning_rate, (step - step % self.interval) / self.steps
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


def fit(
    model: M,
    loss: Callable[[M, np.random.Generator, int], Tensor | Iterator[Tensor]],
    validate: Callable[[M], float],
    schedule: Schedule,
    *,
    seed: int,
    stage: str,
    checkpoint: Path | None = None,
    rate_of: Callable[[str], float] = lambda name: 1.0,
    team: Team = ALONE,
) -> np.ndarray:
    """Minimise `loss`, and leave in `model` the averaged weights that validated best.

    Step i calls loss(model, stream(seed, stage, i), i), so the step count in `checkpoint` is all
    the random state there is. It may yield the loss in parts, which then share their memory.
    `rate_of` scales the learning rate of a parameter, by its name. In a `team`, `loss` is the mean
    over a process's share, and `validate` must give all of them the same number.
    Returns the history (checks, 3): step, training loss, validation loss.
    """
    average, best = copy.deepcopy(model).eval(), copy.deepcopy(model)
    modules = nn.ModuleDict({"model": model, "average": average, "best": best})
    optimiser = _optimiser(model, schedule, rate_of)
    weights, averaged = list[Tensor](model.parameters()), list[Tensor](average.parameters())
    if checkpoint is not None and checkpoint.exists():
        history = _restore(checkpoint, modules, optimiser)
    else:
        with torch.no_grad():
            history = [[0.0, math.nan, validate(average)]]

    interval = max(1, min(schedule.interval, schedule.steps // (3 if schedule.averaging else 1)))
    model.train()
    losses = []
    for step in track(range(int(history[-1][0]), schedule.steps), stage):
        if step % interval == 0 and schedule.exhausted([row[2] for row in history]):
            break
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * schedule.rate(step)
        optimiser.zero_grad()
        rng = stream(seed, stage, step)
        with _dropout_seeded(int(rng.spawn(1)[0].integers(2**62)) + team.rank, weights[0].device):
            value = _backward(loss(model, rng, step))
        team.average([value, *(w.grad for w in weights if w.grad is not None)])
        if nn.utils.clip_grad_norm_(weights, schedule.max_gradient, foreach=True).isfinite():
            optimiser.step()
            losses.append(value.item())
        with torch.no_grad():
            memory = min(interval, 1 + step / 8) if schedule.averaging else 1
            torch._foreach_lerp_(averaged, weights, 1 / memory)
            if (step + 1) % interval and step + 1 < schedule.steps:
                continue
            if not losses:
                raise FloatingPointError(f"{stage}: no finite gradient up to step {step + 1}")
            team.average(_running(model) + _running(average))
            for theirs, ours in zip(average.buffers(), model.buffers(), strict=True):
                theirs.copy_(ours)
            history.append([step + 1, float(np.mean(losses)), validate(average)])
        losses = []
        if _best_check(history) == len(history) - 1:
            best.load_state_dict(average.state_dict())
        if checkpoint is not None and team.leads:
            _store(checkpoint, modules, optimiser, history)
    model.eval().load_state_dict(best.state_dict())
    return np.array(history)


@contextmanager
def _dropout_seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


def _backward(parts: Tensor | Iterator[Tensor]) -> Tensor:
    """The whole loss, after each part has added to the gradients."""
    values = []
    for part in [parts] if isinstance(parts, Tensor) else parts:
        part.backward()
        values.append(part.detach().float())
    return torch.stack(values).sum()


def _running(model: nn.Module) -> list[Tensor]:
    """The normalisations' running means, which each process takes from its own share."""
    frozen = (weight for weight in model.parameters() if not weight.requires_grad)
    return [x for x in (*model.buffers(), *frozen) if x.dtype == torch.float32]


def _best_check(history: list[list[float]]) -> int:
    return int(np.nanargmin([row[2] for row in history]))


def _optimiser(
    model: nn.Module, schedule: Schedule, rate_of: Callable[[str], float]
) -> torch.optim.AdamW:
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            decays = weight.ndim > 1 or schedule.decay_biases
            groups.setdefault((rate_of(name), decays), []).append(weight)
    return torch.optim.AdamW(
        [
            {
                "params": weights,
                "peak": rate * schedule.learning_rate,
                "weight_decay": schedule.weight_decay * decays,
            }
            for (rate, decays), weights in groups.items()
        ],
        betas=schedule.betas,
        fused=True,
    )


def _store(
    path: Path, modules: nn.Module, optimiser: torch.optim.AdamW, history: list[list[float]]
) -> None:
    moments = {
        f"adam/{index}/{name}": value
        for index, state in optimiser.state_dict()["state"].items()
        for name, value in state.items()
    }
    write_tensors(path, {**modules.state_dict(), **moments, "history": np.array(history)})


def _restore(path: Path, modules: nn.Module, optimiser: torch.optim.AdamW) -> list[list[float]]:
    tensors = read_tensors(path)
    history: list[list[float]] = tensors.pop("history").tolist()
    state: dict[int, dict[str, Tensor]] = {}
    for key in [key for key in tensors if key.startswith("adam/")]:
        _, index, name = key.split("/")
        state.setdefault(int(index), {})[name] = tensors.pop(key)
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
    modules.load_state_dict(tensors)
    return history
