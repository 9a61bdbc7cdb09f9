"""The survey forward model: shells to projected maps to masked, noisy mocks; catalogues to maps."""
