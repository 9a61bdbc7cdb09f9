"""Priors, formulas, and the weights that make simulations follow a prior."""
