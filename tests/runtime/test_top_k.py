import random

from streamiforest.statistics.top_k import BoundedTopK


def test_kept_and_evicted_items_match_a_stable_sort():
    rng = random.Random(0)
    items = [{"priority": rng.randrange(20), "index": index} for index in range(200)]
    top = BoundedTopK(15)
    evicted = [top.add_item(item["priority"], item) for item in items]
    expected = sorted(items, key=lambda item: -item["priority"])
    assert top.get_sorted_items() == expected[:15]
    assert top.admission_priority == expected[14]["priority"]
    assert {item["index"] for item in evicted[15:]} == {item["index"] for item in expected[15:]}
    assert (top.reduce_capacity(), top.capacity) == (expected[14], 14)
