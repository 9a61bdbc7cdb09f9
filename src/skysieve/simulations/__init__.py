"""The simulations, their sources, groups and split, and observations laid out like them."""
