"""The survey forward model of Thomsen et al. 2025, "the DES paper" whose sections are cited here.

`forward_model` runs these steps, for a `survey` read by `inputs` and a point of `priors`:

1. `skies` gives matter shells, from `lognormal`, `cosmogrid` or `gower_street`.
2. `shells` projects them to full-sky maps, of which `mocks` cuts out copies of the `footprint`.
3. `shards` stores those noise-free cut-outs.
4. `mocks` adds `counts`, `shapes` and any `systematics`, and ends with `mass_mapping`.

Observed galaxies go through `catalogues` to the same last step.
"""
