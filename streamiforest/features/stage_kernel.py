"""What a feature stage gives `FeatureStages` to run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class StageKernel(NamedTuple):
    """A stage's kernel, and its own arrays. Both hold until the stage's next `prepare_rows`."""

    kernel: Callable[..., None]
    """It takes `arguments`, and then `raw_values, feature_matrix, start, stop, learn`."""
    arguments: tuple[Any, ...]
    always_written: tuple[np.ndarray, ...] = ()
    """Small arrays of state that the kernel updates even without `learn`. They are restored."""
