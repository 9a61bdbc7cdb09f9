"""Wall time to an error ratio of 0.7 on the exact field: the default, sbi's CNN, and camels-paper.

Each starts from the same 4000 fields, with the same threads, and its preprocessing counts. The
clock stops while its posterior means of 400 new fields are compared with the exact ones. A baseline
is stopped at 20 minutes, which is then a lower bound, as it is for one that converges short of 0.7.
`ratio` is the quicker baseline's time over the default's. `ratio_whole_run` charges the default
for all the rest too: its network, verdict, two-point baseline, coverage and report. 35 minutes.
"""

import tempfile
import time
from contextlib import chdir, redirect_stdout, suppress
from io import StringIO
from unittest.mock import patch

import exact_field
import numpy as np
import torch
from common import NO_SYSTEMATICS, finish, train

from skysieve import FieldSet
from skysieve.inference.npe import NPE
from skysieve.recipes.camels_paper import CamelsPaper

TARGET, LIMIT, NEW, DRAWS = 0.7, 1200.0, 400, 100
UNCUT = np.full((NEW, 1), np.inf)


class Stop(Exception):
    pass


class Race:
    """A contestant's clock, and its error ratio so far."""

    def __init__(self, truth, exact, every):
        self.truth, self.exact, self.every = truth, exact, every
        self.start, self.cpu, self.paused = time.perf_counter(), time.process_time(), 0.0
        self.looked, self.best, self.reached = -np.inf, 0.0, None

    @property
    def seconds(self):
        return time.perf_counter() - self.start - self.paused

    def ratio(self, samples):
        return self.exact / exact_field.error(samples.mean(1), self.truth)

    def look(self, sample):
        now, began = self.seconds, time.perf_counter()
        if self.reached is None and (now > self.looked + self.every or now > LIMIT):
            with torch.no_grad(), torch.random.fork_rng():
                self.looked, self.best = now, max(self.best, self.ratio(sample()))
            self.reached = now if self.best >= TARGET else None
            self.paused += time.perf_counter() - began

    def look_or_stop(self, sample):
        self.look(sample)
        if self.reached or self.seconds > LIMIT:
            raise Stop

    def result(self):
        busy = (time.process_time() - self.cpu) / (time.perf_counter() - self.start)
        return {"reached_s": self.reached, "ran_s": self.seconds, "best": self.best, "cores": busy}


def watched(new, look):
    """Calls look(sample) at each validation of the preset's compressor."""
    validation_batch = CamelsPaper.compressor.validation_batch

    def sample(compressor, model):
        """`model` has the weights that are validated."""
        with patch.object(compressor, "model", model):
            t = compressor.at(FieldSet.of(compressor.design.open(new)), UNCUT)
            posterior = CamelsPaper.estimator(compressor).posterior(
                t, UNCUT, compressor.design.prior
            )
            return posterior.sample(DRAWS, seed=0)

    def looking(compressor, *arguments):
        held = validation_batch(compressor, *arguments)
        return lambda model: look(lambda: sample(compressor, model)) or held(model)

    return patch.object(CamelsPaper.compressor, "validation_batch", looking)


def default(theta, x, new, race):
    """It has no posterior until its NPE is fitted."""
    load = NPE.load

    def sample(npe):
        t = npe.compressor.at(FieldSet.of(npe.design.open(new)), UNCUT)
        return npe.posterior(t, UNCUT, npe.design.prior).sample(DRAWS, seed=0)

    def load_and_look(npe, files):
        load(npe, files)
        if npe.name == "npe":
            race.look(lambda: sample(npe))

    with patch.object(NPE, "load", load_and_look):
        settings = f"{NO_SYSTEMATICS}[scales]\nladder = {exact_field.LADDER}"
        analysis = train(".", x, theta, exact_field.PRIORS, settings=settings)[0]
    found = race.result()
    return found | {
        "final": race.ratio(analysis.posterior(new, np.inf).sample(DRAWS, seed=0)),
        "coverage_passes": analysis.results["coverage"]["passes"],
    }


def preset(theta, x, new, race):
    """It takes logarithms, so the fields are raised by a constant."""
    offset = 1 - x.min()
    with suppress(Stop), watched(new + offset, race.look_or_stop):
        train(".", x + offset, theta, exact_field.PRIORS, preset="camels-paper")
    return race.result()


def sbi(theta, x, new, race):
    """NPE with a MAF and CNNEmbedding, at their defaults."""
    from sbi import inference
    from sbi.neural_nets import posterior_nn
    from sbi.neural_nets.embedding_nets import CNNEmbedding
    from sbi.utils import BoxUniform

    torch.manual_seed(0)
    network = posterior_nn("maf", embedding_net=CNNEmbedding(x.shape[1:]), z_score_x="structured")
    prior = BoxUniform(*map(torch.tensor, (exact_field.LOW, exact_field.HIGH)))
    trainer = inference.NPE(prior, network, show_progress_bars=False)
    converged = trainer._converged

    def sample():
        draws = trainer._neural_net.sample((DRAWS,), torch.from_numpy(new)).swapaxes(0, 1)
        return draws.numpy().clip(exact_field.LOW, exact_field.HIGH)

    trainer._converged = lambda *arguments: race.look_or_stop(sample) or converged(*arguments)
    with suppress(Stop), redirect_stdout(StringIO()):
        trainer.append_simulations(torch.tensor(theta).float(), torch.from_numpy(x)).train()
    return race.result()


def main():
    theta, x = exact_field.simulate(4000, np.random.default_rng([0, 0]))
    truth, new = exact_field.simulate(NEW, np.random.default_rng([0, 1]))
    exact = exact_field.error(np.array([*map(exact_field.posterior_mean, new)]), truth)
    found = {}
    for contestant, every in ((default, 0), (sbi, 15), (preset, 15)):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            race = Race(truth, exact, every)
            found[contestant.__name__] = contestant(theta, x.astype("f4"), new.astype("f4"), race)
        print(contestant.__name__, found[contestant.__name__], flush=True)
    ours, times = found["default"], [found[name]["reached_s"] for name in ("sbi", "preset")]
    quicker = min(seconds or LIMIT for seconds in times)
    finish(
        ratio=quicker / (ours["reached_s"] or np.inf),
        ratio_whole_run=quicker / ours["ran_s"],
        lower_bound=not any(times),
        threads=torch.get_num_threads(),
        **found,
    )


if __name__ == "__main__":
    main()
