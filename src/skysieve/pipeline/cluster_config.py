"""Where simulations and fixed statistics are computed."""

from skysieve.pipeline.sections import Section


class Cluster(Section):
    pass
