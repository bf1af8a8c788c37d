"""Migration of one entity field's state from format 1."""

from typing import Any

import numpy as np

from streamiforest.serialization.migrations.layout_v1 import build_records, split_last_axis

_LOG_SPREAD_RANGE = 1400
_MAX_SUPPORT_COUNT = 64


def migrate_entity_state(
    table: np.ndarray, population: np.ndarray, correlations: np.ndarray
) -> dict[str, Any]:
    """Convert an entity field's table, population statistics and correlations."""
    entity_count, number_count = len(table), len(population) - 1
    activity = split_last_axis(
        table[:, None, 1:5], "event_count", "last_time", "mean_gap", "decayed_count"
    )
    # Format 1 had no first times, so each is estimated from the mean gap.
    history_duration = activity["mean_gap"] * (activity["event_count"] - 1)
    activity["first_time"] = activity["last_time"] - history_duration
    activity["burst_start_time"] = activity["last_time"]
    activity["burst_count"] = np.ones((entity_count, 1), np.uint32)
    # One float held the count in its whole part, and the log spread in its fraction.
    fractions, counts = np.modf(table[:, 6::2])
    baselines = build_records(
        (entity_count, number_count),
        center=table[:, 5::2],
        spread=np.exp((fractions - 0.5) * _LOG_SPREAD_RANGE),
        support_count=np.nan_to_num(counts).clip(0, 255).astype(np.uint8),
    )
    # Format 1 had no baselines of ratios, so they start with the next events.
    ratios = baselines[:, 1:].copy()
    ratios["center"] = np.nan
    return {
        "entities": {
            "keys": table[:, 0],
            "arrays": {
                "activity": build_records((entity_count, 1), **activity),
                "baselines": baselines,
                "value_counts": np.where(
                    counts < _MAX_SUPPORT_COUNT, baselines["support_count"], activity["event_count"]
                ).astype(np.uint32)
                * ~np.isnan(counts),
                "ratios": ratios,
            },
        },
        "population_activity": build_records(
            (1,),
            event_count=np.nan_to_num(population[:1, 0]),
            last_time=population[:1, 1],
            mean_log_gap=population[:1, 2],
            initial_times=population[:1, 9:],
        ),
        "populations": _migrate_populations(population[1:]),
        "ratio_populations": _migrate_populations(np.full_like(population[2:], np.nan)),
        "correlations": build_records(
            (number_count,),
            covariances=correlations[:, :16],
            partner_index=correlations[:, 16].astype(np.int64),
            correlation=correlations[:, 17],
        ),
    }


def _migrate_populations(rows: np.ndarray) -> np.ndarray:
    names = "center", "spread", "value_count", "within_spread", "within_count"
    fields = split_last_axis(rows, *names, "last_value", "minimum_step")
    return build_records((len(rows),), **fields, initial_sample=rows[:, 9:])
