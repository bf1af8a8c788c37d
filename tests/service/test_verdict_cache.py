import pytest

from streamiforest import Detector
from streamiforest.feedback.labels import hash_event_id
from streamiforest.service.verdict_cache import (
    decode_verdicts,
    encode_verdicts,
    normalize_event_id,
    normalize_event_ids,
)
from tests.service.harness import SETTINGS, generate_payments

EVENT_IDS = [
    0,
    -3,
    17.0,
    1.5,
    -0.0,
    1e16,
    2**53 + 1,
    2**70,
    "007",
    " a ",
    "e\u0301",
    " " + "b" * 300,
]


@pytest.mark.parametrize("event_id", EVENT_IDS, ids=lambda value: ascii(value)[:12])
def test_normalized_id_names_the_same_event_for_the_detector(event_id):
    assert hash_event_id(normalize_event_id(event_id)) == hash_event_id(event_id)


def test_batch_normalization_equals_that_of_each_id():
    for value in (*EVENT_IDS, "", " ", None, True, [1], float("inf"), 10**300):
        for values in ([value], [value, "a"], [7, value]):
            assert normalize_event_ids(values) == list(map(normalize_event_id, values))


def test_encoded_verdicts_keep_their_values_and_order():
    results = Detector(**SETTINGS, suppress=["id == 'pay-299'"]).process_many(
        generate_payments(400)
    )
    assert (results[0].warming_up, results[399].is_anomaly) == (True, True)
    verdicts = {"aggregated": None} | {str(index): result for index, result in enumerate(results)}
    assert list(decode_verdicts(encode_verdicts(verdicts)).items()) == list(verdicts.items())
