"""The configuration, the stages and the run folder."""
