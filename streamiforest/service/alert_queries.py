"""Reads the alert store. Each query has its own connection, so it can run in any thread."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

type RowId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
type PageSize = Annotated[int, Meta(ge=1, le=1000)]

_LABEL_CONDITIONS = {"true": "label = 1", "false": "label = 0", "none": "label IS NULL"}
_ALERT_COLUMNS = (
    "id, event_number, received_time, event_id, incident_key, group_values, event, label, verdict"
)
_EARLIER_ALERT_COUNT = 10


class AlertFilter(msgspec.Struct, forbid_unknown_fields=True):
    limit: PageSize = 100
    before: RowId | None = None
    """Return alerts with a smaller id: the `next_before` of the previous page."""
    after: RowId | None = None
    search: Annotated[str, Meta(max_length=1000)] = ""
    """Words that must all occur in the event or the reasons, ignoring ASCII case."""
    label: Literal["true", "false", "none"] | None = None
    field: str | None = None
    """A field that one of the reasons names."""
    incident_key: str | None = None
    pages_only: bool = False


class IncidentFilter(msgspec.Struct, forbid_unknown_fields=True):
    limit: PageSize = 100
    before: RowId | None = None
    state: Literal["open", "ended"] | None = None
    pages_only: bool = False


class AlertQueries:
    def __init__(self, path: Path) -> None:
        self._path = path

    def list_alerts(self, query: AlertFilter) -> dict[str, Any]:
        conditions: list[tuple[str, Any]] = [
            ("id < ?", query.before),
            ("id > ?", query.after),
            ("incident_key = ?", query.incident_key),
            ("severity > ?", 0 if query.pages_only else None),
            ("instr(reason_fields, ?)", query.field and msgspec.json.encode(query.field).decode()),
            *(
                ("(event || reason_texts) LIKE ? ESCAPE '!'", _build_like_pattern(word))
                for word in query.search.split()
            ),
        ]
        table = f"{_ALERT_COLUMNS} FROM alerts"
        label_condition = _LABEL_CONDITIONS.get(query.label or "", "1")
        rows, next_before = self._select_page(table, label_condition, conditions, "id", query.limit)
        return {"alerts": list(map(_convert_alert, rows)), "next_before": next_before}

    def get_alert(self, alert_id: int) -> dict[str, Any] | None:
        """Return an alert with its fields' recent values, and its group's earlier alerts."""
        rows = self._select_rows(
            f"SELECT {_ALERT_COLUMNS}, context FROM alerts JOIN contexts ON alert_id = id "
            "WHERE id = ?",
            alert_id,
        )
        if not rows:
            return None
        row = rows[0]
        earlier_rows = self._select_rows(
            f"SELECT {_ALERT_COLUMNS} FROM alerts WHERE group_values = ? AND id < ? "
            f"ORDER BY id DESC LIMIT {_EARLIER_ALERT_COUNT}",
            row["group_values"],
            alert_id,
        )
        context = msgspec.Raw(row.pop("context"))
        earlier_alerts = list(map(_convert_alert, earlier_rows))
        return _convert_alert(row) | {"context": context, "earlier_alerts": earlier_alerts}

    def get_event_ids(self, alert_ids: list[int]) -> dict[int, str | None]:
        """Map each of `alert_ids` that is stored to its event id."""
        rows = self._select_rows(
            "SELECT id, event_id FROM alerts WHERE id IN (SELECT value FROM json_each(?))",
            msgspec.json.encode(alert_ids).decode(),
        )
        return {row["id"]: row["event_id"] for row in rows}

    def list_incidents(self, query: IncidentFilter) -> dict[str, Any]:
        state_conditions = {"open": "outcome IS NULL", "ended": "outcome IS NOT NULL", None: "1"}
        conditions = [
            ("last_alert_id < ?", query.before),
            ("peak_severity > ?", 0 if query.pages_only else None),
        ]
        rows, next_before = self._select_page(
            "* FROM incidents",
            state_conditions[query.state],
            conditions,
            "last_alert_id",
            query.limit,
        )
        for row in rows:
            row["group"] = msgspec.json.decode(row.pop("group_values"))
            row["state"] = "ended" if row["outcome"] else "open"
        return {"incidents": rows, "next_before": next_before}

    def count_rows(self) -> dict[str, int]:
        return self._select_rows(
            "SELECT (SELECT count(*) FROM alerts) AS alerts, "
            "(SELECT count(*) FROM alerts WHERE label = 1) AS true_alerts, "
            "(SELECT count(*) FROM alerts WHERE label = 0) AS false_alerts, "
            "(SELECT count(*) FROM alerts WHERE label IS NULL) AS unlabelled_alerts, "
            "count(*) AS open_incidents, count(nullif(peak_severity, 0)) AS open_paged_incidents "
            "FROM incidents WHERE outcome IS NULL"
        )[0]

    def _select_page(
        self, source: str, condition: str, filters: list[tuple[str, Any]], key: str, limit: int
    ) -> tuple[list[dict[str, Any]], int | None]:
        """Select by descending `key`. A filter whose value is None does not apply."""
        filters = [(sql, value) for sql, value in filters if value is not None]
        where = " AND ".join((condition, *(sql for sql, _ in filters)))
        rows = self._select_rows(
            f"SELECT {source} WHERE {where} ORDER BY {key} DESC LIMIT ?",
            *(value for _, value in filters),
            limit + 1,
        )
        return rows[:limit], rows[limit - 1][key] if len(rows) > limit else None

    def _select_rows(self, sql: str, *parameters: Any) -> list[dict[str, Any]]:
        with closing(sqlite3.connect(self._path)) as connection:
            connection.row_factory = sqlite3.Row
            return list(map(dict, connection.execute(sql, parameters)))


def _build_like_pattern(word: str) -> str:
    text = msgspec.json.encode(word).decode()[1:-1]  # The searched columns hold JSON.
    for character in "!%_":
        text = text.replace(character, f"!{character}")
    return f"%{text}%"


def _convert_alert(row: dict[str, Any]) -> dict[str, Any]:
    verdict: dict[str, Any] = msgspec.json.decode(row.pop("verdict"))
    row["group"] = msgspec.Raw(row.pop("group_values"))
    row["event"] = msgspec.Raw(row["event"])
    row["label"] = None if row["label"] is None else bool(row["label"])
    return verdict | row
