"""The columns of `feature_matrix`. Each stage adds the columns that it alone writes."""

from collections.abc import Iterable

from streamiforest.schema.feature_layout import NUMERIC_KINDS, FeatureKey, RawLayout

EVENT_TIME_COLUMN = 0  # epoch seconds; the event clock's time if the event has none
EVENT_OFFSET_COLUMN = 1  # seconds east of UTC
ELAPSED_COLUMN = 2  # seconds on the event clock, which never decreases
GROUP_COUNT_COLUMN = 3  # events so far with this `by` key
STREAM_ELAPSED_COLUMN = 4  # like ELAPSED_COLUMN, but a window in time does not shorten its gaps
_FIXED_KINDS = ("time", "utc_offset", "elapsed", "group_event_count", "stream_elapsed")

_CATEGORY_WEIGHT = 0.2
_SIGNED_KINDS = (*NUMERIC_KINDS, "deviation", "shift", "lag")
_DIRECTION_SIGNS = {"high": 1, "low": -1, None: 0}


class MatrixLayout:
    """The feature columns under one `RawLayout`.

    The fixed columns come first, and then `raw.fields` as they are scored: counters as increments,
    and numbers that have a `log_scale` as logarithms.

    Attributes
    ----------
    keys : list of FeatureKey
        The key of each column.
    columns : dict of FeatureKey to int
        The inverse of `keys`.
    weights : dict of FeatureKey to float
        The features that every model scores, with their weights in the forest. A number has 1.
    scored_columns : dict of FeatureKey to int
        Columns that the forest reads in place of those features' own.
    score_terms : dict of FeatureKey to int
        Columns, never negative, that are added to the forest's raw score.
    first_linear_column : int
        Start of the numbers before log scaling. Without any, it equals `first_field_column`.
    """

    def __init__(self, raw: RawLayout) -> None:
        self.raw = raw
        self.keys: list[FeatureKey] = []
        self.columns: dict[FeatureKey, int] = {}
        self.weights: dict[FeatureKey, float] = {}
        self.score_terms: dict[FeatureKey, int] = {}
        self.scored_columns: dict[FeatureKey, int] = {}
        self.add_features(map(FeatureKey, _FIXED_KINDS))
        self.first_field_column = self.first_linear_column = self.add_features(raw.fields)
        self.weights |= dict.fromkeys(raw.numbers, 1.0)
        # The categories' total weight is bounded by a fixed share of the numbers' weight.
        categories_per_number = max(1.0, len(raw.categories) / max(1, len(raw.numbers)))
        self.weights |= dict.fromkeys(raw.categories, _CATEGORY_WEIGHT / categories_per_number)
        if any(key.log_scale for key in raw.numbers):
            self.first_linear_column = self.add_number_features("linear")

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.keys)

    def get_direction(self, key: FeatureKey | None) -> int:
        """Return 1 if only high values of a feature are anomalous, -1 if only low ones, else 0."""
        if key is None or key.kind not in _SIGNED_KINDS:
            return 0
        return _DIRECTION_SIGNS[self.raw.settings.directions.get(key.field)]

    def add_features(self, keys: Iterable[FeatureKey], weight: float = 0.0) -> int:
        """Append columns, scored if `weight` is positive. Returns the index of the first."""
        first_column = self.width
        for key in keys:
            self.columns[key] = self.width
            self.keys.append(key)
            if weight:
                self.weights[key] = weight
        return first_column

    def add_score_term(self, key: FeatureKey) -> int:
        """Append a column that is added to the raw score. Returns its index."""
        self.score_terms[key] = self.add_features([key])
        return self.score_terms[key]

    def add_number_features(
        self, kind: str, weight: float = 0.0, entity_field: str = "", lag: int = 0
    ) -> int:
        """Append one column of `kind` for each number. Returns the index of the first."""
        keys = [FeatureKey(kind, key.field, entity_field, lag) for key in self.raw.numbers]
        return self.add_features(keys, weight)
