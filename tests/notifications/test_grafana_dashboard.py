import json
import re
from pathlib import Path

from streamiforest.kafka.metrics import WorkerMetrics
from streamiforest.notifications import NotificationDispatcher
from streamiforest.runtime.metrics import Metrics

DASHBOARD_PATH = Path(__file__).parents[2] / "examples" / "grafana_dashboard.json"


def list_metric_names(collector):
    families = collector.collect()
    return {family.name + "_total" * (family.type == "counter") for family in families}


def test_dashboard_queries_existing_metrics_and_covers_the_shared_ones():
    panels = json.loads(DASHBOARD_PATH.read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    queried_names = set(re.findall(r"(\w+)\{", " ".join(expressions)))
    shared_names = list_metric_names(Metrics().registry)
    shared_names |= list_metric_names(NotificationDispatcher([]))
    assert queried_names <= shared_names | list_metric_names(WorkerMetrics().registry)
    assert {name for name in shared_names if name.startswith("streamiforest")} <= queried_names
