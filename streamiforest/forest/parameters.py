"""The forest's parameters and their validation."""

import math
import numbers

import msgspec

from streamiforest.errors import SettingsError

SCORING_MODES = ("enhanced", "classic")
MAX_NODE_COUNT = 2**26

_INTEGER_RANGES = {
    "n_trees": (1, 10_000),
    "sample_size": (2, 65_536),
    "window_size": (2, 10**15),
    "max_depth": (1, 16),
    "grace_period": (2, 10**15),
    "seed": (0, 2**64 - 1),
}


class ForestParameters(msgspec.Struct, frozen=True, kw_only=True):
    """The model parameters of `StreamingIsolationForest`. An invalid one raises SettingsError."""

    n_trees: int = 100
    sample_size: int = 256
    window_size: int = 8192
    max_depth: int | None = None
    max_features: int | float = 1.0
    grace_period: int = 100
    scoring: str = "enhanced"
    seed: int | None = 0

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("max_depth", "seed"):
                continue
            if not is_integer(value) or not minimum <= value <= maximum:
                raise create_error(name, value, f"an integer from {minimum:,} to {maximum:,}")
            msgspec.structs.force_setattr(self, name, int(value))
        value = self.max_features
        if is_integer(value) and 1 <= value < 2**31:
            msgspec.structs.force_setattr(self, "max_features", int(value))
        elif isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < value <= 1:
            msgspec.structs.force_setattr(self, "max_features", float(value))
        else:
            raise create_error("max_features", value, "a positive integer, or a share in (0, 1]")
        if not isinstance(self.scoring, str) or self.scoring not in SCORING_MODES:
            raise create_error("scoring", self.scoring, " or ".join(map(repr, SCORING_MODES)))
        if self.n_trees << self.depth > MAX_NODE_COUNT:
            raise SettingsError(
                f"`n_trees` {self.n_trees} at depth {self.depth} needs more than "
                f"{MAX_NODE_COUNT:,} nodes; lower `n_trees`, `sample_size` or `max_depth`"
            )

    @property
    def depth(self) -> int:
        """The number of splits from a tree's root to each leaf."""
        classic_depth = math.ceil(math.log2(self.sample_size))
        # A density estimate needs several rows in a leaf, so enhanced trees have two levels fewer.
        enhanced_depth = max(classic_depth - 2, min(classic_depth, 4))
        return self.max_depth or (classic_depth if self.scoring == "classic" else enhanced_depth)

    def count_features_per_tree(self, column_count: int) -> int:
        """Return `max_features` as a count."""
        if isinstance(self.max_features, int):
            return min(self.max_features, column_count)
        return min(max(1, int(self.max_features * column_count)), column_count)


def is_integer(value: object) -> bool:
    """Test for a Python or NumPy integer that is not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def create_error(name: str, value: object, expected: str) -> SettingsError:
    """Return the error for an invalid parameter."""
    return SettingsError(f"`{name}` {value!r} is not valid; expected {expected}")
