"""The constants of the enhanced score. docs/design.md gives the formula.

The weights were fitted on the labelled streams of `benchmarks.accuracy` and on the generated
`benchmarks.hard_cases`; `benchmarks.fit_score_weights` searches around them. The thresholds were
set by hand on the same data. `benchmarks.score_ablation` measures what each rule contributes.
"""

# Fitted weights.
SPARSITY_WEIGHT = 0.08
HIGH_SPARSITY_WEIGHT = 0.38
MAHALANOBIS_WEIGHT = 0.45
TAIL_WEIGHT = 0.25
MIDDLE_TAIL_WEIGHT = 1.3
EXTREME_TAIL_WEIGHT = 1.25
TAIL_GAIN_EXPONENT = 0.25
# The subspace terms grow only logarithmically past this many bits, so the trees affect the order
# of the highest scores.
COMPRESSION_SCALE = 1.75

# The scale of raw scores. These do not affect the order of normal rows.
BASE_SCORE = 1.5
MIN_RAW_SCORE, MAX_RAW_SCORE = 0.01, 1e6
SQUARED_MIDPOINT = 4.5  # the square of the raw score that is normalized to 0.5

# Trees.
HIGH_SPARSITY_START = 1.0
# A split leaves at least this share of a node's volume on each side, so its logarithm is finite.
MIN_SPLIT_SHARE = 0.01

# Tails, in bits. For a normal column, 0.4 is at 3 standard deviations and 1.2 at 7.
MIDDLE_TAIL_START, MIDDLE_TAIL_LENGTH = 0.4, 0.8
EXTREME_TAIL_START, EXTREME_TAIL_LENGTH = 1.2, 1.5

# Added to the squared distance ratio, so that its logarithm is bounded next to a landmark.
DISTANCE_FLOOR = 0.5

# A missing value has no surprisal in a column that lacks this share of its values.
COMMON_MISSING_RATE = 0.05
MISSING_WEIGHT = 0.6

# A value's violation is its squared conditional z-score over (its squared marginal z-score plus
# this offset). It is large only for a common value that contradicts other columns.
VIOLATION_OFFSET = 8.0
MIN_TYPICAL_VIOLATION = 1.25
# The level rises from 0 to 1 over this range of bits above the typical violation.
VIOLATION_START, VIOLATION_LENGTH = 0.5, 1.0
# At level 1, a raw score moves this share of the way to this score, which is above nearly all
# rows of Gaussian data.
VIOLATION_WEIGHT, VIOLATION_SCORE = 0.9, 4.5

# Odd-numbered groups scale a column by its central range, but by at least its range over this.
MAX_RANGE_RATIO = 10.0
# Up to this many values of a sample are replaced, if they are this many times further from the
# median than all others.
MAX_OUTLIER_COUNT, OUTLIER_RATIO = 3, 50.0
# Variance added in every direction, so that an exact relation between columns has a tolerance.
RIDGE_VARIANCE = 1e-4

# Column weights.
MIN_STATIONARITY = 0.02  # the weight of a column whose variance is all drift
CORRELATION_GAIN = 1.0  # multiplies the sum of squared correlations
# A sparse column equals its median in at least this share of rows. It has this weight if it leaves
# the median at least at this rate: a set flag then counts as about one standard deviation.
SPARSE_TIE_SHARE, SPARSE_WEIGHT, SPARSE_ONSET_RATE = 0.6, 0.2, 0.0075
# Its weight returns to 1 over this range of squared correlation with a column that is not sparse.
SPARSE_CORRELATION_START, SPARSE_CORRELATION_LENGTH = 0.03, 0.1

# A landmark in a dense minority cluster is at least this many typical distances from any row.
CLUSTER_DISTANCE_PENALTY = 4.0
# The cluster is this many median radii from the sample's center.
MIN_CLUSTER_OFFSET = 1.4
# Its members are within this share of that offset, and within this many median radii.
CLUSTER_RADIUS_SHARE, MAX_CLUSTER_RADIUS = 0.4, 1.3
# Out to this share of the offset, there are at most this many other rows for each member.
CLUSTER_MARGIN_SHARE, MAX_MARGIN_DENSITY = 0.58, 0.2
MIN_CLUSTER_SIZE, MAX_CLUSTER_SHARE = 3, 0.42
# If this share of its members follow another member, it is a regime of the stream and is normal.
MAX_CONSECUTIVE_SHARE = 0.6

# A recurring mode has this share of the window, this many median absolute deviations out.
MIN_MODE_SHARE, MIN_MODE_OFFSET = 0.007, 2.5
# It also has this raw score, or else is this many median absolute deviations out in a column
# whose median has less than this share.
MIN_MODE_SCORE, FAR_MODE_OFFSET, DISCRETE_TIE_SHARE = 3.0, 6.0, 0.1
# In shares of its offset from the median: its radius, and the margin around it.
MODE_RADIUS_SHARE, MODE_MARGIN_SHARE = 0.04, 0.2
MAX_MODE_MARGIN_DENSITY = 0.1  # other rows in the margin, for each member
