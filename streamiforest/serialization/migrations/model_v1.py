"""Migration of a scoring model's state, and of the time series state, from format 1."""

from typing import Any

import numpy as np

from streamiforest.serialization.array_codec import unpack_array
from streamiforest.serialization.migrations.forest_v1 import migrate_ensemble_state
from streamiforest.serialization.migrations.layout_v1 import (
    build_records,
    convert_to_records,
    migrate_feature_key,
    split_last_axis,
    unpack_arrays,
)

_HISTORY_BIN_COUNT = 4097  # of five minutes
_DAILY_BIN_COUNT = 96
_MAX_SHARED_HISTORY_KEYS = 1024


def migrate_series_state(
    keys: np.ndarray, histories: np.ndarray, number_count: int, state: dict[str, Any]
) -> dict[str, Any]:
    """Convert each group's lags, and each model's seasonal bins. `state` is the whole detector's.

    Format 1's moving averages covered 32 events, which the forecasts relearn in as many.
    """
    settings = state["settings"]
    series_width, lag_count = 7 * settings["series"], settings["shingle"] - 1
    histories = histories.reshape(len(keys), number_count, series_width + lag_count)
    lags = histories[..., series_width:].reshape(len(keys), number_count * lag_count)
    models = [([key], model) for key, _, model in state["keys"]["models"]]
    if settings["by"] is None:
        if not (series_width or lag_count):
            keys, lags = np.zeros(1), np.zeros((1, 0))
        models = [(keys[-_MAX_SHARED_HISTORY_KEYS:].tolist(), state["model"])]
    return {
        "groups": {"keys": keys, "arrays": {"lags": lags}},
        "histories": [
            {"keys": model_keys, **history}
            for model_keys, model in models
            if (history := _migrate_seasonal_bins(unpack_array(model["arrays"][6])))
        ],
    }


def _migrate_seasonal_bins(bins: np.ndarray) -> dict[str, Any] | None:
    """Lay out the means of each bin's last five visits in time. `bins` is (number, bin, slot)."""
    cycles, counts = bins[..., 0], bins[..., 2]
    numbers, indices = np.nonzero((counts > 0) & (np.abs(cycles) < 1e9))
    if not len(numbers):
        return None
    is_daily = indices < _DAILY_BIN_COUNT
    widths, periods = np.where(is_daily, 3, 6), np.where(is_daily, 288, 2016)
    starts = cycles[numbers, indices].astype(int) * periods
    starts += np.where(is_daily, indices, indices - _DAILY_BIN_COUNT) * widths
    visits = bins[numbers, indices]
    visit_means = np.column_stack([visits[:, 1] / visits[:, 2], visits[:, 4:]])
    last_bin = int(starts.max())
    means = np.full((len(bins), _HISTORY_BIN_COUNT), np.nan)
    for is_selected in (~is_daily, is_daily):  # the finer bins overwrite the coarser
        for age, offset in np.ndindex(visit_means.shape[1], 6):
            positions = starts - age * periods + offset - last_bin + _HISTORY_BIN_COUNT - 1
            is_kept = is_selected & (offset < widths) & ~np.isnan(visit_means[:, age])
            is_kept &= (positions >= 0) & (positions < _HISTORY_BIN_COUNT)
            means[numbers[is_kept], positions[is_kept]] = visit_means[is_kept, age]
    return {"last_bin": last_bin, "means": means}


def migrate_model_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert one scoring model."""
    arrays, reference_sample = unpack_arrays(state["arrays"]), unpack_array(state["probes"])
    return {
        "forest": migrate_ensemble_state(state["forest"]),
        "column_keys": [key and migrate_feature_key(*key) for key in state["columns"]],
        "column_medians": arrays[11],
        "blocks": _migrate_blocks(*arrays[:3]),
        "novelty": _migrate_novelty(*arrays[3:6]),
        "hours": convert_to_records(arrays[8].T, "event_count", "rarity"),
        "has_hours": state["season_bins"] > 0,
        "series_blocks_remaining": {},
        "calibrator": _migrate_calibrator(*arrays[9:11]),
        "reference_sample": {
            "rows": reference_sample[:, 2:],
            "initial_scores": reference_sample[:, 0],
            "latest_scores": reference_sample[:, 1],
            "rescore_interval": state["beat"] or None,
        },
    }


def _migrate_blocks(status: np.ndarray, sizes: np.ndarray, durations: np.ndarray) -> dict[str, Any]:
    progress = split_last_axis(
        status[None],
        *("block_length", "closed_event_count", "window_share", "last_elapsed"),
        *("block_start_elapsed", "closed_seconds", "remaining_event_count", "closed_block_count"),
    )
    return {
        "remaining_event_count": int(progress.pop("remaining_event_count")[0]),
        "progress": build_records((1,), **progress),
        "event_counts": sizes,
        "duration_seconds": durations,
    }


def _migrate_novelty(rates: np.ndarray, values: np.ndarray, ranges: np.ndarray) -> dict[str, Any]:
    range_fields = split_last_axis(
        ranges,
        *("value_count", "minimum", "maximum"),
        *("epoch_minimum", "epoch_maximum", "warmup_blocks_remaining"),
    )
    range_fields["is_tracked"] = range_fields["value_count"] >= 0
    range_fields["value_count"] = np.maximum(range_fields["value_count"], 0)
    zeros = np.zeros_like(values[:, :-1, 0])
    return {
        "field_rates": build_records(
            rates.shape[:-1],
            **split_last_axis(rates, "block_count", "surprisal", "long_term_rate", block_rates=8),
            run_length=np.zeros(rates.shape[:-1]),
            mean_run_length=np.zeros(rates.shape[:-1]),
        ),
        "category_values": build_records(
            zeros.shape,
            **split_last_axis(values[:, :-1], "hash", "weight", "new_blocks_remaining", "position"),
            last_seen=zeros,
            mean_gap=zeros + 1,
        ),
        "categories": build_records(
            (len(values),),
            **split_last_axis(values[:, -1], "inserted_count", "typical_weight", "mode_hash"),
            value_count=zeros[:, 0],
        ),
        "value_ranges": build_records((len(ranges),), **range_fields),
    }


def _migrate_calibrator(work: np.ndarray, history: np.ndarray) -> dict[str, Any]:
    status, scores, fingerprints, point_scores, log_p_values, recurring, rates = work[:, None]
    counts = split_last_axis(
        status[:, 2:5].astype(np.int64), "block_event_count", "point_count", "recurring_count"
    )
    calibration = build_records(
        (1,),
        **counts,
        **split_last_axis(status[:, 5:], "tail_scale", "median_score", "e_folding_scale"),
        dispersions=np.ones((1, 2)),
        controlled_count=np.zeros(1),
        spent_tokens=np.zeros((1, 2)),
        point_scores=point_scores[:, :256],
        point_log_p_values=log_p_values[:, :256],
        block_scores=scores,
        block_fingerprints=fingerprints,
        recurring_fingerprints=recurring,
        recurring_rates=rates,
    )
    return {
        "calibration": calibration,
        "score_history": history[:, 0],
        "fingerprint_history": history[:, 1],
    }
