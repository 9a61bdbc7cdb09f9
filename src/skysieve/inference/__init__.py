"""Priors, flows and posteriors."""
