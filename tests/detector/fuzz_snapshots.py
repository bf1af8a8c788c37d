"""Load snapshots that are corrupt but have a valid checksum, and use those that load.

Run it with NUMBA_BOUNDSCHECK=1, so that an invalid index raises. Its argument is the round count.
"""

import contextlib
import random
import sys
import warnings

import msgspec
import numpy as np

from streamiforest import Detector, SnapshotError
from streamiforest.serialization import container
from tests.detector.streams import generate_payments

SCALARS = [None, 0, -1, 1, 7, 2**31, 2**63 - 1, -1e300, 0.5, np.nan, "", "amount", "id", [], True]
ARRAY_VALUES = [np.nan, np.inf, -np.inf, -1, 0, 0.5, 3, 300, 5000, 1e18, -1e18, 1e300]


def is_packed_array(node):
    return isinstance(node, list) and len(node) == 3 and isinstance(node[2], bytes)


def list_entries(node):
    """Yield every (container, key) of a tree, without entering arrays."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list) and not is_packed_array(node[key]):
            yield from list_entries(node[key])


def corrupt_tree(tree, rng):
    sections = [name for name, section in tree.items() if section and name != "settings"]
    entries = list(list_entries(tree[rng.choice(sections)]))
    arrays = [node[key] for node, key in entries if is_packed_array(node[key])]
    if arrays and rng.random() < 0.7:
        array = rng.choice(arrays)
        values = np.frombuffer(array[2], array[0]).copy()
        values[:: rng.choice([1, 7, 10**6])] = np.array(rng.choice(ARRAY_VALUES)).astype(array[0])
        array[2] = values.tobytes()
    else:
        node, key = rng.choice(entries)
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(SCALARS)


def run_fuzzer(round_count):
    warnings.simplefilter("ignore")
    rng, events = random.Random(0), generate_payments(3400, step_seconds=900)
    common = {"n_trees": 5, "time": "ts", "fields": ["amount", "geo", "total"]}
    bodies = []
    for settings in ({"entities": "card", "series": True}, {"by": "shop", "window": "30d"}):
        detector = Detector(**common, **settings)
        detector.process_many(events[:2800])
        tree = container.decode_snapshot(detector.to_bytes(), "detector", dict)
        # The control: the tree loads and continues exactly unless it is corrupted.
        control = Detector.from_bytes(container.encode_snapshot("detector", tree))
        assert control.process_many(events[2800:]) == detector.process_many(events[2800:])
        bodies.append(msgspec.msgpack.encode(tree))
    loaded_count = 0
    for _ in range(round_count):
        tree = msgspec.msgpack.decode(rng.choice(bodies))
        corrupt_tree(tree, rng)
        with contextlib.suppress(SnapshotError):
            detector = Detector.from_bytes(container.encode_snapshot("detector", tree))
            loaded_count += 1
            assert len(detector.process_many(events[2800:])) == 600
    assert 0.2 * round_count < loaded_count < 0.8 * round_count, loaded_count


if __name__ == "__main__":
    run_fuzzer(int(sys.argv[1]))
