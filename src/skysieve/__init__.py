"""Simulation-based inference on cosmological maps, from the scales that can be trusted."""

from importlib import import_module
from typing import Any

from skysieve.errors import InputError, RunError, SamplingError, UntrustedScaleWarning

__version__ = "0.2.0"

_MODULES = {
    "running": ["run", "load", "unblind"],
    "analysis": ["Analysis"],
    "report.side_by_side": ["compare"],
    # Results
    "checks.ranks": ["Verdict"],
    "checks.diagnosis": ["Diagnosis", "Cause", "Explanation"],
    "recipes.budget": ["Budget", "Allowance"],
    "inference.posterior": ["Posterior", "Diagnostics"],
    "inference.summary": ["Summary"],
    "inference.constraints": ["Constraint"],
    "inference.model_comparison": ["Tension", "BayesFactor"],
    "recipes.likelihood": ["LogLikelihood"],
    "checks.coverage": ["Coverage"],
    "checks.validation": ["Validation"],
    "checks.robustness": ["Robustness", "Contamination"],
    "checks.predictive": ["Predictive"],
    "checks.suites": ["Suite"],
    "report.findings": ["Finding"],
    # Surveys
    "survey.forward_model": ["ForwardModel"],
    "survey.shards": ["Shards"],
    "survey.mocks": ["Mock"],
    # For extensions
    "systematics.operators": ["Systematic"],
    "recipes.default": ["Recipe"],
    "stage": ["Stage", "Job"],
    "simulations.simulations": ["Simulations"],
    "simulations.field_set": ["FieldSet"],
    "store.stage_files": ["StageFiles"],
    "summaries.compressor": ["Compressor"],
    "inference.estimator": ["PosteriorEstimator"],
    "inference.sampled": ["LikelihoodPosterior"],
    "checks.test": ["Test"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = ["InputError", "RunError", "SamplingError", "UntrustedScaleWarning", *_HOMES]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `skysieve --help` does not wait for torch.
    if name == "figures":
        return import_module("skysieve.figures")
    if name in _HOMES:
        return getattr(import_module(f"skysieve.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'skysieve' has no attribute {name!r}")
