import numpy as np

from streamiforest.features.normal_rates import compute_rates


def compute_median_rate(rates, event_counts):
    event_counts = np.array(event_counts, float)
    counts = (np.array(rates) * event_counts)[None]
    return compute_rates(counts, event_counts)[0].item()


def test_short_warmup_blocks_do_not_outweigh_later_blocks():
    assert compute_median_rate([0.5] * 3 + [0.125] * 5, [128, 96, 80, 64, 48, 40, 32, 32]) == 0.5


def test_long_blocks_of_a_flood_do_not_decide_the_median():
    assert compute_median_rate([0.5] * 4 + [0.125] * 4, [10_000] * 4 + [128] * 4) == 0.125
