"""The one training loop: AdamW, averaged weights, early stopping, and exact resumption."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from skysieve.progress import track
from skysieve.store.files import read_tensors, write_tensors
from skysieve.streams import stream, torch_seed
from skysieve.training.members import copy_member
from skysieve.training.team import ALONE, Team

M = TypeVar("M", bound=nn.Module)
CHECKPOINT_S = 1.0


@dataclass(frozen=True)
class Schedule:
    """At most `steps` steps, validated every `interval`.

    Training stops early when the validation loss has not fallen by `gain` for `patience`
    validations, nor for half as many as came before. Gradients are clipped to the norm
    `max_gradient`. With `averaging`, the result is an exponential moving average of the weights.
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
        """Whether to stop early, given the validation losses so far."""
        last = 0
        for i, loss in enumerate(losses):
            if loss < losses[last] - self.gain:
                last = i
        return len(losses) - 1 - last >= max(self.patience, last / 2)

    def prolonged(self) -> "Schedule":
        """Twice the steps, with less weight decay. A restart first loses ground, so all are run."""
        steps = 2 * self.steps
        return replace(self, steps=steps, weight_decay=self.weight_decay / 10, patience=steps)

    def rate(self, step: int) -> float:
        """The learning rate's multiplier: a short warm-up, then half a cosine."""
        warm = min(1.0, (step + 1) / min(50, 0.03 * self.steps))
        return warm * (1 + math.cos(math.pi * step / self.steps)) / 2


@dataclass(frozen=True)
class Epochs(Schedule):
    """PyTorch's default AdamW with no early stopping, cosine-annealed to 1e-6 epoch by epoch."""

    betas: tuple[float, float] = (0.9, 0.999)
    max_gradient: float = math.inf
    averaging: bool = False
    decay_biases: bool = True

    def exhausted(self, losses: list[float]) -> bool:
        return False

    def rate(self, step: int) -> float:
        floor = 1e-6 / self.learning_rate
        progress = (step - step % self.interval) / self.steps  # an epoch is `interval` steps
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


def weight_decay(examples: int) -> float:
    """For a small density network. Like a prior, it counts for less the more data there are."""
    return float(np.clip(2000 / examples, 0.05, 1.0))


def fit(
    model: M,
    loss: Callable[[M, np.random.Generator, int], Tensor | Iterator[Tensor]],
    validate: Callable[[M], float | list[float]],
    schedule: Schedule,
    *,
    seed: int,
    stage: str,
    checkpoint: Path | None = None,
    rate_of: Callable[[str], float] = lambda name: 1.0,
    team: Team = ALONE,
) -> np.ndarray:
    """Minimise `loss`, and leave in `model` the averaged weights that validated best.

    Args:
        loss: Called at step i as loss(model, stream(seed, stage, i), i), so the step count is the
            only random state. It may yield the loss in parts, to hold one graph at a time.
        validate: The validation loss of a model. It must agree between the processes of `team`.
            A cross-fitted ensemble gives each member's loss on its own fold. A member then keeps
            the step that was best for the others, so that no fold enters its own early stopping.
        checkpoint: Written at validations, `CHECKPOINT_S` seconds apart or more. If it exists,
            training resumes from it exactly.
        rate_of: The factor on a parameter's learning rate, given its name.
        team: The processes whose gradients are averaged. `loss` is the mean over one's share.

    Returns:
        The step, training loss and validation loss at each validation, with shape (n, 3).
    """
    average = copy.deepcopy(model).eval()
    best = copy.deepcopy(model)
    modules = nn.ModuleDict({"model": model, "average": average, "best": best})
    optimiser = _optimiser(model, schedule, rate_of)
    weights = list[Tensor](model.parameters())
    averaged = list[Tensor](average.parameters())
    if checkpoint is not None and checkpoint.exists():
        history = _restore(checkpoint, modules, optimiser)
    else:
        with torch.no_grad():
            history = [[0.0, math.nan, *_with_mean(validate(average))]]

    interval = max(1, min(schedule.interval, schedule.steps // (3 if schedule.averaging else 1)))
    model.train()
    losses, stored_at = [], -math.inf
    for step in track(range(int(history[-1][0]), schedule.steps), stage):
        if step % interval == 0 and all(map(schedule.exhausted, _criteria(history).tolist())):
            break
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * schedule.rate(step)
        optimiser.zero_grad()
        rng = stream(seed, stage, step)
        dropout_seed = int(rng.spawn(1)[0].integers(2**62)) + team.rank
        with torch_seed(dropout_seed, weights[0].device):
            value = _backward(loss(model, rng, step))
        team.average([value, *(w.grad for w in weights if w.grad is not None)])
        if nn.utils.clip_grad_norm_(weights, schedule.max_gradient, foreach=True).isfinite():
            optimiser.step()
            losses.append(value.item())
        with torch.no_grad():
            memory = min(interval, 1 + step / 8) if schedule.averaging else 1
            get_ema_multi_avg_fn(1 - 1 / memory)(averaged, weights, None)
            if (step + 1) % interval and step + 1 < schedule.steps:
                continue
            if not losses:
                raise FloatingPointError(f"{stage}: no finite gradient up to step {step + 1}")
            team.average(_running_statistics(model) + _running_statistics(average))
            for theirs, ours in zip(average.buffers(), model.buffers(), strict=True):
                theirs.copy_(ours)
            history.append([step + 1, float(np.mean(losses)), *_with_mean(validate(average))])
        losses = []
        is_best = np.nanargmin(_criteria(history), 1) == len(history) - 1
        if is_best.all():
            best.load_state_dict(average.state_dict())
        else:
            for member in np.flatnonzero(is_best).tolist():
                copy_member(average, best, member, len(is_best))
        if checkpoint is not None and team.leads and time.monotonic() > stored_at + CHECKPOINT_S:
            _store(checkpoint, modules, optimiser, history)
            stored_at = time.monotonic()
    model.eval().load_state_dict(best.state_dict())
    return np.array(history)[:, :3]


def _with_mean(losses: float | list[float]) -> list[float]:
    return [float(np.mean(losses)), *np.atleast_1d(losses).tolist()]


def _criteria(history: list[list[float]]) -> np.ndarray:
    """The losses (members, n_validations) that decide where each member stops."""
    losses = np.array(history)[:, 3:].T
    if len(losses) == 1:
        return losses
    return np.array([np.delete(losses, k, 0).mean(0) for k in range(len(losses))])


def _backward(parts: Tensor | Iterator[Tensor]) -> Tensor:
    """Accumulate the gradients of each part of the loss, and return the total loss."""
    values = []
    for part in [parts] if isinstance(parts, Tensor) else parts:
        part.backward()
        values.append(part.detach().float())
    return torch.stack(values).sum()


def _running_statistics(model: nn.Module) -> list[Tensor]:
    """The normalisation layers' running moments, which differ between the processes."""
    frozen = (weight for weight in model.parameters() if not weight.requires_grad)
    return [x for x in (*model.buffers(), *frozen) if x.dtype == torch.float32]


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
