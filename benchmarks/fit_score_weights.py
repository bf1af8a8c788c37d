"""Fits the weights of the default score by coordinate search, starting from the current ones.

The objective is the mean of the figures of `score_ablation`. A step is taken only if it gains more
than `--min-gain`, so that the weights do not follow the noise between seeds. It prints the
constants for `streamiforest/forest/score_weights.py`. One pass takes a few minutes.
"""

from statistics import fmean

from benchmarks.score_ablation import create_evaluator, create_parser
from benchmarks.timing import print_header, print_row
from streamiforest.forest import score_weights

FITTED_NAMES = (
    "SPARSITY_WEIGHT",
    "HIGH_SPARSITY_WEIGHT",
    "MAHALANOBIS_WEIGHT",
    "TAIL_WEIGHT",
    "MIDDLE_TAIL_WEIGHT",
    "EXTREME_TAIL_WEIGHT",
    "TAIL_GAIN_EXPONENT",
    "COMPRESSION_SCALE",
)
STEP_FACTOR = 1.5


def fit_weights(evaluate_variant, min_gain):
    """Multiply or divide one weight at a time, until a whole pass takes no step."""
    weights = {name: getattr(score_weights, name) for name in FITTED_NAMES}
    best_objective, previous_weights = fmean(evaluate_variant(weights).values()), None
    print_header("Weight", "Value", "Objective", "Gain")
    while weights != previous_weights:
        previous_weights = weights
        for name in FITTED_NAMES:
            for value in (weights[name] * STEP_FACTOR, weights[name] / STEP_FACTOR):
                objective = fmean(evaluate_variant(weights | {name: value}).values())
                gain = objective - best_objective
                print_row([name, f"{value:.3g}", f"{objective:.4f}", f"{gain:+.4f}"])
                if gain > min_gain:
                    weights, best_objective = weights | {name: value}, objective
                    break
    return weights


def main(argv: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--min-gain", type=float, default=0.005)
    args = parser.parse_args(argv)
    with create_evaluator(args.streams, args.seeds) as evaluate_variant:
        weights = fit_weights(evaluate_variant, args.min_gain)
    print()
    for name, value in weights.items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
