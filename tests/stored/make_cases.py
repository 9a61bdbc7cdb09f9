"""Store each of the tiny analyses in cases.py in the current format, with its answers.

    python tests/stored/make_cases.py [CASE ...]

Run it once for each new format version. The folders of released versions never change.
Large weights are filled from a seed and frozen, and the rest are trained, so each model is
consistent with its own calibration and still takes little room.
"""

import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from archive import fingerprint, pack, seeded, unpack
from cases import CASES, PARTS, answers, write_inputs

import skysieve
from skysieve.report import page
from skysieve.store.folder import FORMAT_VERSION
from skysieve.training import loop

LARGE = 256
known = {}


def fit_small_weights(model, loss, validate, schedule, fit=loop.fit, **options):
    for weight in (w for w in model.parameters() if w.numel() > LARGE):
        if fingerprint(weight) not in known and (weight.any() or weight.numel() > 16 * LARGE):
            scale = max(3**0.5 * weight.square().mean().sqrt().item(), 0.01)
            how = len(known), round(scale, 4), list(weight.shape)
            weight.data.copy_(seeded(*how))
            known[fingerprint(weight)] = how
        if weight.requires_grad and fingerprint(weight) in known:
            # The optimiser skips a weight with no gradient.
            weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", None))
    if not schedule.averaging:  # the papers' rates would learn nothing in so few steps
        schedule = replace(schedule, learning_rate=0.01 / schedule.rate(5))
    return fit(model, loss, validate, schedule, **options)


def make(name, folder, scratch):
    x = write_inputs(name, scratch)
    run = skysieve.run(scratch / "analysis.toml", scratch / "run", **PARTS.get(name, {})).path
    pack(run, folder / f"{name}.zip", known)
    copy = unpack(folder / f"{name}.zip", scratch / "copy")
    for file in (path for path in run.rglob("[!.]*") if path.is_file()):
        assert file.read_bytes() == (copy / file.relative_to(run)).read_bytes(), file
    np.savez(folder / f"{name}.npz", fields=x, **answers(name, copy, x))


if __name__ == "__main__":
    warnings.simplefilter("ignore", skysieve.UntrustedScaleWarning)
    skysieve.Analysis  # noqa: B018  (imports every module that trains)
    for module in list(sys.modules.values()):
        if module is not loop and vars(module).get("fit") is loop.fit:
            module.fit = fit_small_weights
    page.data_uri = lambda figure: ""
    (out := Path(__file__).parent / f"format{FORMAT_VERSION}" / "cases").mkdir(exist_ok=True)
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            make(case, out, Path(temporary))
