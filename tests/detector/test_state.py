import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from streamiforest import Detector, SnapshotError
from streamiforest.serialization import container
from tests.detector.streams import generate_gaussian_events, generate_payments


@pytest.fixture(scope="module")
def snapshot():
    detector = Detector(entities="card")
    detector.process_many(generate_payments(600))
    return detector.to_bytes()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "not a streamiforest snapshot"),
        (lambda data: b"amount,card\n1,2\n", "not a streamiforest snapshot"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"x", "checksum"),
        (lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:], "checksum"),
        (lambda data: data[:12] + b"\x09" + data[13:], "version 9, newer"),
        (lambda data: container.encode_snapshot("forest", {}), "not a 'detector'"),
    ],
)
def test_a_corrupt_file_raises_snapshot_error(snapshot, tmp_path, corrupt, message):
    path = tmp_path / "state"
    path.write_bytes(corrupt(snapshot))
    with pytest.raises(SnapshotError, match=f"{path}: .*{message}"):
        Detector.load(path)


def test_a_new_file_is_private_and_an_old_one_keeps_its_mode(tmp_path):
    path = tmp_path / "state"
    Detector().save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    Detector().save(path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_keeps_the_previous_file(snapshot, tmp_path):
    path = tmp_path / "state"
    path.write_bytes(snapshot)
    detector = Detector.load(path)
    detector.process_many(generate_payments(300, seed=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(snapshot) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="state"):
            detector.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == snapshot
    assert os.listdir(tmp_path) == ["state"]


@pytest.mark.slow
def test_a_kill_during_save_leaves_a_whole_state(snapshot, tmp_path):
    path = tmp_path / "state"
    program = "import sys\nfrom streamiforest.serialization import container\n"
    program += "data = open(sys.argv[1], 'rb').read()\nprint(flush=True)\n"
    program += "while True: container.write_atomically(sys.argv[1], data)"
    path.write_bytes(snapshot)
    for delay in (0.003, 0.011, 0.029):
        with subprocess.Popen([sys.executable, "-c", program, path], stdout=-1) as process:
            process.stdout.readline()
            time.sleep(delay)
            process.send_signal(signal.SIGKILL)
        assert Detector.load(path).n_events == 600


@pytest.mark.parametrize("count", [2**31 - 1024, 2**53 - 1024])
def test_counters_do_not_overflow(count):
    new_detector, old_detector = Detector(), Detector()
    for detector in (new_detector, old_detector):
        detector.process_many(generate_gaussian_events(5120))
    encoder = old_detector._pipeline.encoder
    encoder.event_count = count
    for field_statistics in encoder.schema.state.fields.values():
        field_statistics.last_seen_at = count
    old_detector = Detector.from_bytes(old_detector.to_bytes())
    events = generate_gaussian_events(2000, seed=1) + generate_gaussian_events(20, center=9)
    assert old_detector.process_many(events) == new_detector.process_many(events)
    assert old_detector.n_events == count + len(events)


@pytest.mark.slow
def test_corrupt_state_with_a_valid_checksum_is_refused_or_stays_in_bounds():
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    command = [sys.executable, "-m", "tests.detector.fuzz_snapshots", "400"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def decode_body(snapshot):
    return container.decode_snapshot(snapshot, "detector", dict)


def test_state_is_restored_by_name_and_not_by_position(snapshot):
    def reverse_keys(node):
        if not isinstance(node, dict):
            return node
        return {key: reverse_keys(node[key]) for key in reversed(node)}

    body = decode_body(snapshot)
    blocks = body["shared_model"]["blocks"] = reverse_keys(body["shared_model"]["blocks"])
    assert next(iter(blocks)) != next(iter(decode_body(snapshot)["shared_model"]["blocks"]))
    reordered = Detector.from_bytes(container.encode_snapshot("detector", body))
    assert reordered.to_bytes() == snapshot


def test_a_wrong_array_is_named_with_its_shape(snapshot):
    body = decode_body(snapshot)
    body["shared_model"]["blocks"]["event_counts"] = np.zeros(3)
    with pytest.raises(SnapshotError, match=r"event_counts has shape \(3,\); expected \(8,\)"):
        Detector.from_bytes(container.encode_snapshot("detector", body))


def test_saving_never_replaces_a_pipe_or_device(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        Detector().save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
