"""The interface of every test of misspecification."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Stage
from skysieve.summaries.compressor import Compressor


class Test(Stage):
    """An out-of-distribution test: it scores how unlike the simulations a field is, at each rung.

    To write one, set `name` and `columns`, and define `fit`, `load` and `scores`. Fit it on
    training fields only. The scores need no calibration: the verdict ranks them among held-out
    simulations.
    """

    __test__ = False  # for pytest
    columns: Sequence[str]
    """The names of its test statistics, as the report shows them."""

    def __init__(self, compressor: Compressor) -> None:
        super().__init__(compressor.design, compressor)
        self.compressor, self.statistics = compressor, compressor.statistics

    @abstractmethod
    def scores(self, data: FieldSet) -> np.ndarray:
        """Test statistics (n, n_scales, n_columns), larger where a field is more unusual.

        Those at a rung must depend on nothing finer than that rung.
        """
