"""The anomalies that Isolation Forests are known to miss, under both scorings."""

import argparse
from functools import partial

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.timing import print_header, print_row
from streamiforest import StreamingIsolationForest

EVENT_COUNT, FEATURE_COUNT, WARMUP_COUNT = 10_000, 12, 256
SCORING_MODES = "classic", "enhanced"


def mix_factors(rng, factors, feature_count=FEATURE_COUNT):
    """Return linear combinations of latent factors, plus noise."""
    loadings = rng.normal(size=(factors.shape[1], feature_count))
    return factors @ loadings + 0.1 * rng.normal(size=(len(factors), feature_count))


def draw_factors_and_labels(rng, share, factor_count=3):
    return rng.normal(size=(EVENT_COUNT, factor_count)), rng.random(EVENT_COUNT) < share


def generate_broken_correlations(rng):
    factors, is_anomaly = draw_factors_and_labels(rng, 0.02)
    rows = mix_factors(rng, factors)
    for column in rows.T:
        column[is_anomaly] = rng.choice(column[~is_anomaly], is_anomaly.sum())
    return rows, is_anomaly


def generate_broken_pair(rng, share, feature_count):
    """Two random features are nearly equal, except in anomalies."""
    factors, is_anomaly = draw_factors_and_labels(rng, share)
    rows = mix_factors(rng, factors, feature_count)
    one, other = rng.choice(feature_count, 2, replace=False)
    rows[:, one] = rng.normal(size=EVENT_COUNT)
    rows[:, other] = rows[:, one] + 0.02 * rng.normal(size=EVENT_COUNT)
    rows[is_anomaly, other] -= 2 * np.sign(rows[is_anomaly, other])
    return rows, is_anomaly


def generate_gap_between_modes(rng):
    factors, is_anomaly = draw_factors_and_labels(rng, 0.02, factor_count=2)
    factors[:, 0] = np.where(
        is_anomaly, factors[:, 0] / 2, factors[:, 0] + rng.choice([-5, 5], EVENT_COUNT)
    )
    return mix_factors(rng, factors), is_anomaly


def generate_noise_features(rng):
    factors, is_anomaly = draw_factors_and_labels(rng, 0.1)
    rows = mix_factors(rng, factors)
    rows[is_anomaly] = rng.uniform(-6, 6, (is_anomaly.sum(), FEATURE_COUNT)) * rows.std(axis=0)
    return np.hstack([rows, rng.normal(size=(EVENT_COUNT, 40))]), is_anomaly


def generate_dense_cluster(rng, share):
    factors, is_anomaly = draw_factors_and_labels(rng, share)
    factors[is_anomaly] = 6 + 0.3 * factors[is_anomaly]
    return mix_factors(rng, factors), is_anomaly


def generate_minor_mode(rng):
    """A quarter of the events form a second mode, which is normal."""
    factors, is_anomaly = draw_factors_and_labels(rng, 0.02)
    factors[~is_anomaly, 0] += np.where(rng.random((~is_anomaly).sum()) < 0.25, 8, 0)
    factors[is_anomaly, 1:] *= 5 / np.linalg.norm(factors[is_anomaly, 1:], axis=1, keepdims=True)
    return mix_factors(rng, factors), is_anomaly


CASES = {
    "2% break the correlations": (generate_broken_correlations, "AP"),
    "2% lie between two modes": (generate_gap_between_modes, "AP"),
    "10% far out, 40 noise features": (generate_noise_features, "AP"),
    "A dense group, 10%": (partial(generate_dense_cluster, share=0.1), "AUC"),
    "A dense group, 20%": (partial(generate_dense_cluster, share=0.2), "AUC"),
    "A dense group, 30%": (partial(generate_dense_cluster, share=0.3), "AUC"),
    "2% far out, beside a normal 25% mode": (generate_minor_mode, "AP"),
    **{
        f"{share:.1%} break one pair of {feature_count} features": (
            partial(generate_broken_pair, share=share, feature_count=feature_count),
            "AP",
        )
        for share, feature_count in [
            *((0.002, feature_count) for feature_count in (12, 32, 40, 100)),
            (0.02, 12),
        ]
    },
}
METRICS = {"AP": average_precision_score, "AUC": roc_auc_score}


def measure_quality(case, scoring, seed):
    """Return the metric of `case` on one generated stream."""
    generate, metric = CASES[case]
    rows, is_anomaly = generate(np.random.default_rng([seed, 6]))
    scores = StreamingIsolationForest(scoring=scoring, seed=seed).score_learn_many(rows)
    return METRICS[metric](is_anomaly[WARMUP_COUNT:], scores[WARMUP_COUNT:])


def measure_axis_bias(feature_count, radius, scoring, seed):
    """Compare scores on the diagonals and the axes of an isotropic Gaussian, at `radius`.

    Returns the difference, and its share of the increase from the bulk to `radius`.
    """
    rng = np.random.default_rng(seed)
    forest = StreamingIsolationForest(scoring=scoring, seed=seed)
    forest.learn_many(rng.normal(size=(EVENT_COUNT, feature_count)))
    signs = rng.choice([-1.0, 1.0], (240, feature_count))
    axes = forest.score_many(radius * signs * np.eye(feature_count)[np.arange(240) % feature_count])
    diagonals = forest.score_many(radius * signs / np.sqrt(feature_count))
    bulk = forest.score_many(rng.normal(size=(1000, feature_count)))
    difference = diagonals.mean() - axes.mean()
    return difference, difference / ((diagonals.mean() + axes.mean()) / 2 - bulk.mean())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args(argv).seeds)
    print_header("Case", "Metric", "Classic", "Default", "Default, worst seed")
    for case, (_, metric) in CASES.items():
        classic, default = (
            [measure_quality(case, scoring, seed) for seed in seeds] for scoring in SCORING_MODES
        )
        figures = np.mean(classic), np.mean(default), min(default)
        print_row([case, metric, *(f"{figure:.3f}" for figure in figures)])
    print_header("Diagonals' score minus axes' (share of the increase)", "Classic", "Default")
    for feature_count, radius in ((2, 3), (2, 4), (2, 6), (4, 5), (12, 5), (12, 8)):
        means = (
            np.mean([measure_axis_bias(feature_count, radius, scoring, s) for s in seeds], 0)
            for scoring in SCORING_MODES
        )
        cells = (f"{difference:+.3f} ({share:+.0%})" for difference, share in means)
        print_row([f"{feature_count} features, {radius} deviations out", *cells])


if __name__ == "__main__":
    main()
