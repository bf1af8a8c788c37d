import tracemalloc
from decimal import Decimal

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from streamiforest import EventError, StreamiforestError, Verdict
from streamiforest.evaluation import ALERT_RATES, Evaluation, read_label

WARMING_UP = Verdict(0.0, 1.0, False, True)


def create_verdict(score, p_value=0.5):
    return Verdict(float(score), float(p_value), bool(p_value <= 0.03), False)


def build_evaluation(verdicts, labels, batch_size=1000):
    evaluation = Evaluation()
    for start in range(0, len(verdicts), batch_size):
        evaluation.add(verdicts[start : start + batch_size], labels[start : start + batch_size])
    return evaluation


@pytest.mark.parametrize(
    "value",
    [True, 1, 1.0, "1", "1.0", "1,0", "'1'", " TRUE ", "Yes", "y", "Anomaly", "fraud", "attack.",
     np.True_, np.int8(1), np.float32(1), Decimal("1.00")],
)  # fmt: skip
def test_anomalous_label_formats(value):
    assert read_label(value) is True


@pytest.mark.parametrize(
    "value", [False, 0, -0.0, "0", "0.000", "False", "no", "N", "normal.", "BENIGN", np.False_]
)
def test_normal_label_formats(value):
    assert read_label(value) is False


@pytest.mark.parametrize("value", [None, "", " ", float("nan"), "NA", "null", "?", pd.NA])
def test_missing_label_formats(value):
    assert read_label(value) is None


@pytest.mark.parametrize("value", [2, 0.5, "maybe", [1], {"a": 1}, float("inf"), "x" * 10_000])
def test_other_labels_are_refused_briefly(value):
    with pytest.raises(EventError, match="is not understood") as raised:
        read_label(value)
    assert len(str(raised.value)) < 250


def test_minus_one_is_ambiguous():
    with pytest.raises(EventError, match="-1 is ambiguous"):
        read_label(-1)


def assert_matches_scikit_learn(scores, p_values, labels, batch_size):
    verdicts = list(map(create_verdict, scores, p_values, strict=False))
    summary = build_evaluation(verdicts, labels, batch_size).summary()
    assert summary.roc_auc == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert summary.average_precision == pytest.approx(
        metrics.average_precision_score(labels, scores)
    )
    assert [row.alert_rate for row in summary.rates] == list(ALERT_RATES)
    for row in (*summary.rates, summary.flagged):
        alerts = np.array(p_values) <= (row.alert_rate or 0.03)
        expected = metrics.precision_recall_fscore_support(
            labels, alerts, average="binary", zero_division=0
        )
        assert (row.precision, row.recall, row.f1) == pytest.approx(expected[:3])
        assert (row.alerts, row.true_alerts) == (alerts.sum(), (alerts & labels).sum())


def test_a_long_stream_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.random(20_000) < 0.02
    scores = 1 / (1 + np.exp(-rng.normal(2 * labels)))
    assert_matches_scikit_learn(scores, (1 - scores) ** 2, labels.tolist(), batch_size=777)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([*ALERT_RATES, 1.0]), st.booleans())),
    st.integers(1, 5),
)
@pytest.mark.slow
def test_ties_agree_with_scikit_learn(rows, batch_size):
    steps, p_values, labels = zip(*rows, (2, 1.0, True), (2, 1.0, False), strict=True)
    assert_matches_scikit_learn(np.array(steps) / 4, p_values, list(labels), batch_size)


def test_warm_up_and_unlabelled_events_are_left_out_and_counted():
    verdicts = [
        WARMING_UP,
        WARMING_UP,
        create_verdict(0.9),
        create_verdict(0.1),
        create_verdict(0.99),
    ]
    summary = build_evaluation(verdicts, [True, None, True, False, None]).summary()
    assert (summary.events, summary.anomalies) == (2, 1)
    assert (summary.warming_up, summary.unlabelled) == (2, 1)
    assert summary.roc_auc == summary.average_precision == 1
    assert msgspec.json.decode(msgspec.json.encode(summary))["rates"][0]["alerts"] == 0


def test_labels_given_as_text_are_not_all_true():
    assert (
        build_evaluation([create_verdict(0.9), create_verdict(0.1)], ["1", "0"]).summary().roc_auc
        == 1
    )


@pytest.mark.parametrize(
    ("verdicts", "labels", "cause"),
    [
        ([], [], "there are no events"),
        ([WARMING_UP] * 2, [True, False], "all 2 events fell in the detector's warm-up"),
        ([create_verdict(0.5)] * 2, [None, None], "none of the 2 events after warm-up has a label"),
        (
            [WARMING_UP, create_verdict(0.5), create_verdict(0.6)],
            [True, False, False],
            "all 2 .* normal;",
        ),
        ([create_verdict(0.5)] * 2, [True, True], "all 2 .* as anomalies;"),
    ],
)
def test_one_class_is_an_error_that_says_why(verdicts, labels, cause):
    with pytest.raises(StreamiforestError, match=cause):
        build_evaluation(verdicts, labels).summary()


def test_lengths_must_match():
    with pytest.raises(StreamiforestError, match="1 verdicts but 2 labels"):
        Evaluation().add([create_verdict(0.5)], [True, False])


def test_adding_continues_after_a_summary():
    evaluation = build_evaluation([create_verdict(0.9), create_verdict(0.1)], [True, False])
    assert evaluation.summary().roc_auc == 1
    evaluation.add([create_verdict(0.95)] * 1000, [False] * 1000)
    assert evaluation.summary().roc_auc == pytest.approx(1 / 1001)


def test_memory_is_a_few_bytes_an_event():
    verdicts = [create_verdict(i / 1000) for i in range(1000)]
    labels = [i % 100 == 0 for i in range(1000)]
    build_evaluation(verdicts, labels).summary()  # NumPy imports some of its parts on first use.
    evaluation = Evaluation()
    tracemalloc.start()
    for _ in range(200):
        evaluation.add(verdicts, labels)
    evaluation.summary()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * 200_000
