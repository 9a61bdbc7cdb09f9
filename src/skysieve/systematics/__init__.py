"""Systematics: operators that change a field, their amplitudes' priors, and spoiled simulations."""
