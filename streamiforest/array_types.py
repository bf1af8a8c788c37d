"""Type aliases for the NumPy arrays that kernels take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
type RecordArray = NDArray[Any]
"""An array with a structured dtype."""
type Record = Any
"""One element of a `RecordArray`. It is a view: writing a field changes the array."""
