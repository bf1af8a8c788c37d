"""The cost of encoding events, as a multiple of the cost of decoding their JSON with msgspec.

python -m benchmarks.encoder_speed
"""

import datetime as dt
import math
import struct
import time
from functools import partial

import msgspec
import numpy as np
import pandas as pd
import polars as pl

from benchmarks.events import generate_payments
from streamiforest import Settings
from streamiforest.detector.batches import generate_batches
from streamiforest.encoding.event_encoder import EventEncoder
from streamiforest.encoding.generated_encoder import generate_encode_function
from streamiforest.encoding.value_encoders import build_field_encoders
from streamiforest.events.scalars import normalize_scalar
from streamiforest.schema.tracker import SCHEMA_UPDATE_INTERVAL

EVENT_COUNT = 32_768
ROUND_COUNT = 5
START_TIME = dt.datetime(2024, 3, 13, tzinfo=dt.UTC)
TIME_FORMATS = {
    "epoch seconds": lambda moment: int(moment.timestamp()),
    "ISO 8601": dt.datetime.isoformat,
    "access log": "{:%d/%b/%Y:%H:%M:%S %z}".format,
}


def generate_timed_payments(format_time):
    return [
        payment | {"ts": format_time(START_TIME + dt.timedelta(seconds=index))}
        for index, payment in enumerate(generate_payments(EVENT_COUNT))
    ]


def encode_stream(encoder, events):
    raw_values = np.zeros((SCHEMA_UPDATE_INTERVAL, encoder.layout.width))
    for batch, _ in generate_batches(events, None):
        start = 0
        while start < len(batch):
            start += encoder.encode_events(batch, None, start, raw_values)[0]
            if not encoder.event_count % SCHEMA_UPDATE_INTERVAL:
                encoder.update_schema()
                assert encoder.layout.width == raw_values.shape[1]


def create_encoder(events, **settings):
    """Return an encoder that is past its warm-up and early role reviews."""
    encoder = EventEncoder(Settings.read(settings))
    for event in events[: encoder._settings.grace_period]:
        encoder.buffer_warmup_event(event, None)
    encode_stream(encoder, events)
    return encoder


def build_closure(field_encoders):
    """Return the alternative to generated code: a loop over one object's known fields."""
    scalars, children = [], {}
    for path, encoder in field_encoders.items():
        head, dot, tail = path.partition(".")
        if dot:
            children.setdefault(head, {})[tail] = encoder
        elif encoder.column is not None:
            scalars.append((path, *encoder, encoder.is_numeric))
    closures = [(key, build_closure(encoders)) for key, encoders in children.items()]
    known_keys = frozenset(path.partition(".")[0] for path in field_encoders)

    def encode_object(members, cells):
        assert known_keys.issuperset(members)
        for key, column, convert, hashes, is_numeric in scalars:
            value = members.get(key)
            if is_numeric and type(value) in (float, int, bool):
                cells[column] = value
            elif type(value) is str:
                cells[column] = 1.0 if hashes is None else hashes[value]
            else:
                cells[column] = convert(normalize_scalar(value))
        for key, closure in closures:
            closure(members[key], cells)

    return encode_object


def measure_ratios(works, events):
    """Return each work's least CPU time, divided by that of decoding `events`."""
    lines = list(map(msgspec.json.encode, events))

    def decode_lines():
        for line in lines:
            msgspec.json.decode(line)

    measure_min_seconds = np.full(len(works) + 1, math.inf)
    for _ in range(ROUND_COUNT):
        for index, work in enumerate((decode_lines, *works.values())):
            start = time.process_time()
            work()
            measure_min_seconds[index] = min(
                measure_min_seconds[index], time.process_time() - start
            )
    return dict(zip(works, measure_min_seconds[1:] / measure_min_seconds[0], strict=True))


def measure_record_functions(events):
    encoder = create_encoder(events)
    width, field_encoders = (
        encoder.layout.width,
        build_field_encoders(encoder.layout, encoder.schema),
    )
    generated = generate_encode_function(field_encoders, width, encoder.schema.path_filter, False)
    closure, pack_row = build_closure(field_encoders), struct.Struct(f"{width}d").pack_into
    raw_values = np.zeros((1, width))

    def run_generated():
        for event in events:
            generated(event, raw_values, 0)

    def run_closure():
        for event in events:
            closure(event, cells := [math.nan] * width)
            pack_row(raw_values, 0, *cells)

    return measure_ratios(
        {"fields only, generated": run_generated, "fields only, closures": run_closure}, events
    )


def measure_containers(name, events, frame, **settings):
    works = {
        f"{name}, {container}": partial(encode_stream, create_encoder(events, **settings), data)
        for container, data in (("dicts", events), ("frame", frame))
    }
    return measure_ratios(works, events)


def main():
    ratios = measure_record_functions(generate_timed_payments(TIME_FORMATS["epoch seconds"]))
    for name, format_time in TIME_FORMATS.items():
        events = generate_timed_payments(format_time)
        ratios |= measure_containers(f"payments, {name}", events, pl.DataFrame(events), time="ts")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(EVENT_COUNT, 100))).add_prefix("x")
    ratios |= measure_containers("100 floats", frame.to_dict("records"), frame)
    print("| Input | Encoding time / JSON decoding time |\n|---|--:|")
    for name, ratio in ratios.items():
        print(f"| {name} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
