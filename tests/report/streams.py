"""Reports of streams whose verdicts are either real or stubbed."""

import json
import re
from types import SimpleNamespace

import numpy as np

from streamiforest import Detector, Reason, Settings, Verdict
from streamiforest.events.timestamps import TimestampParser
from streamiforest.report import Report

START_TIME = 1_704_067_200
SPIKE_INDEX = 900


def generate_readings(size=1200):
    """Generate one event a minute. The load at SPIKE_INDEX is an outlier."""
    rng = np.random.default_rng(0)
    events = [
        {
            "at": START_TIME + 60 * index,
            "load": round(rng.normal(50, 5), 2),
            "disk": {"wait": round(rng.lognormal(1, 0.3), 2)},
            "zone": ["east", "west", "north"][rng.integers(3)],
            "note": float(rng.normal()),
        }
        for index in range(size)
    ]
    if size > SPIKE_INDEX:
        events[SPIKE_INDEX]["load"] = 5000.0
    return events


def create_scored_report(events, labels=None, title="readings", **settings):
    """Score the events with a real detector, and return the report and the verdicts."""
    detector = Detector(**settings)
    report = Report(title, detector)
    verdicts = []
    for start in range(0, len(events), 500):
        batch = slice(start, start + 500)
        verdicts += detector.process_many(events[batch])
        report.add(events[batch], verdicts[batch], labels and labels[batch])
    return report, verdicts


def create_stub_report(roles=None, title="stub", **settings):
    """Create an empty report, for verdicts from `create_verdict`."""
    detector = SimpleNamespace(
        settings=Settings.read(settings),
        field_roles=roles or {"x": "number"},
        alert_threshold=0.7,
        window_span=None,
        time_reader=TimestampParser(settings.get("time_format")),
    )
    return Report(title, detector)


def create_verdict(
    score, attributed_fields=("x",), text="x is anomalous", incident=1, threshold=0.7
):
    if score < threshold:
        return Verdict(score, 0.5, False, False)
    reasons = tuple(
        Reason(field, None, None, 1 / len(attributed_fields), text) for field in attributed_fields
    )
    return Verdict(score, 0.001, True, False, reasons, incident, 1.0)


def render_report(report, output_directory):
    """Return the page's HTML and its chart data."""
    report.write(output_directory / "report.html")
    page = (output_directory / "report.html").read_text("utf-8")
    return page, json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
