"""Summarizes a run batch by batch, and renders its HTML page."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec

from streamiforest.errors import MissingExtraError
from streamiforest.evaluation import Evaluation
from streamiforest.report import charts, tables, text
from streamiforest.report.stream_axis import StreamAxis
from streamiforest.report.summary import StreamSummary
from streamiforest.serialization import container
from streamiforest.transforms.interval_reasons import rewrite_roles
from streamiforest.verdict import Verdict

if TYPE_CHECKING:
    from streamiforest.detector import Detector


def require_extra() -> None:
    """Raise `MissingExtraError` unless the libraries that draw the page are installed."""
    if not (find_spec("jinja2") and find_spec("plotly")):
        raise MissingExtraError("the HTML report", "report")


class Report:
    """One HTML page about a detector's verdicts, which opens offline.

    Call `add` after each batch, then `write`. Memory and the page's size are bounded: the charts
    show a sample of the stream, which always includes the highest alerts.

    Parameters
    ----------
    title : str
        The page's heading.
    detector : Detector
        The detector that gives the verdicts. Its settings, roles and threshold are read.
    """

    def __init__(self, title: str, detector: Detector) -> None:
        require_extra()  # Fails before the stream is scored.
        self.title = title
        self.detector = detector
        self._summary = StreamSummary(detector.settings)

    def add(
        self,
        events: Sequence[Mapping[str, Any]],
        verdicts: Sequence[Verdict],
        labels: Sequence[bool | None] | None = None,
    ) -> None:
        """Add the batch that the detector has just scored.

        Parameters
        ----------
        events : sequence of dict
            The events that the detector accepted.
        verdicts : sequence of Verdict
            One for each event.
        labels : sequence of bool or None, optional
            One for each event: True for an anomaly, None if unknown.
        """
        self._summary.add_batch(events, verdicts, labels, self.detector.alert_threshold)

    def write(self, path: container.AnyPath, evaluation: Evaluation | None = None) -> None:
        """Write the page atomically, with `evaluation`'s metrics. `add` may be called again."""
        container.write_atomically(path, _render_html(self._build_context(evaluation)).encode())

    def _build_context(self, evaluation: Evaluation | None) -> dict[str, Any]:
        summary, settings = self._summary, self.detector.settings
        roles = rewrite_roles(settings, self.detector.field_roles)
        metrics = evaluation.summary() if evaluation else None
        points, alerts = summary.select_points(), list(summary.top_alerts)
        stream_axis = StreamAxis(summary, points, self.detector.time_reader)
        attribution = charts.compute_field_attribution(alerts)
        fields = charts.build_field_charts(points, roles, attribution)
        top_events = islice(alerts or summary.top_unflagged, tables.TOP_ROW_COUNT)
        return {
            "title": text.truncate_text(self.title, 200),
            "summary": summary,
            "settings": settings,
            "changed_settings": tables.list_changed_settings(settings),
            "window_span": self.detector.window_span,
            "stream_axis": stream_axis,
            "metrics": metrics,
            "point_count": len(points),
            "top_alert_count": len(alerts),
            "top_rows": [
                tables.build_event_row(event, stream_axis, settings) for event in top_events
            ],
            "incidents": summary.incidents.find_largest(),
            "field_rows": tables.build_field_rows(roles, attribution, list(summary.uniform_sample)),
            "markers": {marker for field in fields for marker in field.scale.markers.values()},
            "field_count": len(roles),
            "plots": {
                "has_times": stream_axis.has_times,
                "points": charts.build_point_columns(points, stream_axis),
                "threshold": sorted(
                    (stream_axis.compute_position(number), round(threshold, 4))
                    for number, threshold in summary.buckets.estimate_thresholds()
                ),
                "incidents": charts.build_incident_spans(summary.incidents, stream_axis),
                "has_groups": bool(settings.group_fields),
                "fields": fields,
                "scatter": [i for i, field in enumerate(fields) if field.role != "entity"][:2],
                "histogram": charts.build_histogram(summary),
                "curve": evaluation
                and metrics
                and charts.build_precision_recall_curve(evaluation, metrics),
            },
        }


def read_asset(name: str) -> str:
    """Read a file of assets/. The dashboard serves `theme.css` and `charts.js` too."""
    return files(__package__).joinpath("assets", name).read_text("utf-8")


def _render_html(context: dict[str, Any]) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        format_count="{:,}".format,
        truncate_text=text.truncate_text,
        format_percent=text.format_percent,
        format_time=text.format_time,
        format_duration=text.format_duration,
    )
    scripts = [get_plotlyjs(), read_asset("charts.js") + read_asset("report.js")]
    return environment.from_string(read_asset("report.html")).render(
        context,
        style=read_asset("theme.css") + read_asset("report.css"),
        scripts=scripts,
        # The Content-Security-Policy allows these scripts and no others.
        hashes=[
            base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
            for script in scripts
        ],
        # Without a "<", no text in the data can end its script element.
        data=msgspec.json.encode(context["plots"]).decode().replace("<", "\\u003c"),
    )
