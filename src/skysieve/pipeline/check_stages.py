"""The stages that test a trained model on mocks, before any observation is looked at."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from skysieve.checks import contaminations
from skysieve.checks.validation import Alone, Gains, Mocks, Sufficiency, Tested, Validation
from skysieve.inference.likelihood import at
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.likelihood_stages import FRACTIONS
from skysieve.pipeline.stages import Stages
from skysieve.pipeline.trained import Safeguards
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.store.files import read_json, write_record
from skysieve.streams import stream
from skysieve.summaries.regression import Estimator
from skysieve.summaries.sky_notes import SkyNotes

BASELINE_MOCKS, SCATTER_MOCKS, REGRESSION_FIELDS = 250, 50, 8000


class CheckStages(Stages):
    def update(self, model: list[str]) -> None:
        config, design = self.inputs.config, self.trained.design
        settings = [model, config.coverage.parameters, design.plane, design.derived]
        self.stage(self.validation, settings)
        twins = [[name, *pair.digest()] for name, pair in self.inputs.contaminations.items()]
        self.stage(self.safeguards, settings, twins, self.trained.folders["verdict"].name)
        if design.kind == "sphere":
            self.stage(self.sky, model)

    def sky(self, path: Path) -> dict[str, Any]:
        notes = SkyNotes.of(self.trained.cuts, self.inputs.source, self.fields)
        write_record(path / "sky.safetensors", notes)
        return {}

    @property
    def tested(self) -> list[str] | None:
        return self.inputs.config.coverage.parameters

    def validation(self, path: Path) -> dict[str, Any]:
        trained, gains, sufficiency = self.trained, None, None
        mocks, tested = trained.mocks, trained.coverage(self.tested)
        probes: list[Alone] = []
        if isinstance(trained, Hybrid):
            gains = self._gains(trained, mocks, tested, trained.cuts.rungs)
            probes = self._probes(trained, mocks) if len(trained.cuts.probes) > 1 else []
            lost = read_json(trained.folders["likelihood"] / "notes.json").get("bits_lost")
            sufficiency = Sufficiency(
                np.array(FRACTIONS),
                self._errors(trained),
                lost and np.array(lost, float),
                self._scatter(trained, mocks),
            )
        found = Validation(tested.coverage, tested.predictions, gains, sufficiency, probes)
        write_record(path / "validation.safetensors", found)
        return {}

    def _try_out(self, model: Hybrid, mocks: Mocks, cuts: np.ndarray) -> Tested:
        t = model.simulated(self.fields, self.held[mocks.index], cuts).unbind(1)
        each = [
            model.posterior(x, np.tile(cut, (len(x), 1))) for x, cut in zip(t, cuts, strict=True)
        ]
        return model.try_out(each, mocks, cuts.max(1), self.tested)

    def _probes(self, trained: Hybrid, mocks: Mocks) -> list[Alone]:
        """Each alone, at the finest rung."""
        found = []
        for cut in trained.cuts.alone(trained.cuts.ladder[-1]):
            tested = self._try_out(trained, mocks, cut[None])
            found.append(Alone(tested.coverage, self._gains(trained, mocks, tested, cut[None])))
        return found

    def _gains(
        self, trained: Hybrid, mocks: Mocks, whole: Tested, cuts: np.ndarray
    ) -> Gains | None:
        if trained.baseline is None:
            return None
        places = Mocks(np.arange(len(mocks.ids)), mocks.theta, mocks.weights, mocks.ids)
        fewer = places.from_prior(BASELINE_MOCKS)
        tested = self._try_out(
            trained.baseline, replace(fewer, index=mocks.index[fewer.index]), cuts
        )
        return Gains.of(tested, whole.widths, fewer.index)

    def _errors(self, trained: Hybrid) -> np.ndarray | None:
        """The uncut regression's error with a part of the simulations, over that with them all."""
        likelihoods = trained.likelihoods
        unused = trained.route == "likelihood" and len(likelihoods.layout.entries)
        if unused or not trained.design.statistics:
            return None
        rng, allowed = stream(self.seed, "learning"), trained.features.projection.allowed[-1]
        training = thin(self.split.training, self.ids, REGRESSION_FIELDS, rng)
        order = rng.permutation(np.unique(self.ids[training]))
        validation = self.as_prior(self.split.validation)[:: -(-len(self.split.validation) // 4000)]

        def arrays(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            z = trained.cached_z(rows) * trained.features.standardiser.varies
            return z[:, allowed], trained.design.frame.standardise(self.inputs.theta[rows])

        def log_error(simulations: np.ndarray) -> float:
            rows = training[np.isin(self.ids[training], simulations)]
            weights = thinned_weights(self.inputs.levelled, rows, self.ids)
            estimator = Estimator.fit(*arrays(rows), weights)
            r = estimator(z)[:, : u.shape[1]] - u
            return float(
                np.linalg.slogdet(r.T @ r + 1e-12 * np.eye(r.shape[1]))[1] / 2 / r.shape[1]
            )

        z, u = arrays(validation)
        parts = [np.array_split(order, round(1 / fraction)) for fraction in FRACTIONS]
        errors = [np.mean([log_error(part) for part in split]) for split in parts]
        return np.asarray(np.exp(np.array(errors) - log_error(order)))

    def _scatter(self, trained: Hybrid, mocks: Mocks) -> float | None:
        """Each member's posterior is had by reweighting draws of the run's own."""
        likelihoods, prior, rows = (
            trained.likelihoods,
            trained.prior,
            mocks.from_prior(SCATTER_MOCKS),
        )
        if likelihoods.single.density.members == 1:
            return None
        t = torch.from_numpy(trained.held_out.summaries[rows.index, -1])
        cut = trained.rung(len(trained.cuts.ladder) - 1, len(t))
        q, observed = trained.posterior(t, cut), likelihoods.batch(likelihoods.data(t, cut), cut)
        u, scatters = q.draw(400, stream(self.seed, "members")), []
        log_ratio = prior.log_density(u) - q.log_density(np.nan_to_num(u))
        for row in np.flatnonzero(np.isfinite(log_ratio).all(1)):
            batch = at(observed, np.full(u.shape[1], row), likelihoods.framed(prior, u[row]))
            weights = softmax(
                likelihoods.single.each(batch).numpy(force=True) + log_ratio[row], axis=1
            )
            scatters.append(np.mean((weights @ u[row]).var(0, ddof=1) / u[row].var(0)))
        return float(np.sqrt(np.median(scatters)))

    def safeguards(self, path: Path) -> dict[str, Any]:
        """Find the robust cut, and test the whole procedure: first the verdict, then the fit."""
        trained, twins, mocks = self.trained, self.inputs.contaminations, self.trained.mocks
        robustness = contaminations.search(trained, twins, trained.plane) if twins else None
        trained.safeguards = Safeguards(robustness, None, 0.0)
        scores = trained.calibration.null[mocks.index]
        verdict = trained.calibration.verdict(
            scores, trained.cuts.ladder, trained.tests, leave_out=mocks.ids
        )
        cut = trained.default_cut(verdict.trusted_scales)
        fitted, coverage = cut.max(1) > 0, None
        if len(np.unique(mocks.ids[fitted])) > 1:
            cut, rows = cut[fitted], self.held[mocks.index[fitted]]
            posterior = trained.posterior(
                trained.simulated(self.fields, rows, cut[:, None])[:, 0], cut
            )
            scale = np.array([np.nan])
            coverage = trained.try_out([posterior], mocks.take(fitted), scale, self.tested).coverage
        found = Safeguards(robustness, coverage, float(np.average(~fitted, weights=mocks.weights)))
        write_record(path / "safeguards.safetensors", found)
        return {}
