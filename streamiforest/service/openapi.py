"""The OpenAPI description of the service. Its schemas are generated from the message types."""

from importlib.metadata import version
from typing import Any

import msgspec

from streamiforest.service.alert_queries import AlertFilter, IncidentFilter
from streamiforest.service.event_log import Label
from streamiforest.settings import DECISION_SETTINGS, Settings
from streamiforest.verdict import Verdict

_OBJECT = {"type": "object"}


def build_openapi_document() -> dict[str, Any]:
    types = (Verdict, Label, AlertFilter, IncidentFilter, Settings)
    (verdict, label, *_), schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    settings = schemas.pop("Settings")["properties"]
    decision_settings = _OBJECT | {"properties": {n: settings[n] for n in DECISION_SETTINGS}}
    error_members = {"error": {"type": "string"}, "index": {"type": "integer"}}
    schemas["Error"] = _OBJECT | {"properties": error_members, "required": ["error"]}
    error = {"$ref": "#/components/schemas/Error"}

    def describe_operation(
        summary: str, reply: Any = _OBJECT, body: Any = None, parameters: Any = None
    ) -> dict[str, Any]:
        success = {"description": "Success"} | (_describe_content(reply) if reply else {})
        operation: dict[str, Any] = {
            "summary": summary,
            "responses": {
                "200": success,
                "default": {"description": "An error"} | _describe_content(error),
            },
            "parameters": [
                {
                    "name": name,
                    "in": "path" if name == "id" else "query",
                    "required": name == "id",
                    "schema": schema,
                }
                for name, schema in (parameters or {}).items()
            ],
        }
        if body:
            operation["requestBody"] = {"required": True} | _describe_content(body)
        return operation

    operations = {
        "post /v1/events": describe_operation(
            "Score and learn an event, or an array of events",
            {"anyOf": [verdict, {"type": "array", "items": {"anyOf": [verdict, error]}}]},
            _allow_array(_OBJECT),
            {"learn": {"type": "boolean", "default": True}},
        ),
        "post /v1/labels": describe_operation("Label events", body=_allow_array(label)),
        "get /v1/alerts": describe_operation(
            "List alerts, newest first", parameters=schemas.pop("AlertFilter")["properties"]
        ),
        "get /v1/alerts/{id}": describe_operation(
            "Get an alert with its context", parameters={"id": {"type": "integer"}}
        ),
        "get /v1/incidents": describe_operation(
            "List incidents, latest alert first",
            parameters=schemas.pop("IncidentFilter")["properties"],
        ),
        "get /v1/status": describe_operation("Get the state, settings, field roles and counts"),
        "get /v1/activity": describe_operation(
            "Get throughput and scores over time",
            parameters={"span": {"enum": ["5m", "1h", "24h"]}},
        ),
        "patch /v1/settings": describe_operation(
            "Change decision settings. The reply may also have a list of `warnings`",
            decision_settings,
            decision_settings,
        ),
        "post /v1/settings/preview": describe_operation(
            "Count the recent alerts that other decision settings would keep",
            body=decision_settings,
        ),
        "get /health": describe_operation("Check readiness") | {"security": []},
        "get /metrics": describe_operation("Get Prometheus metrics, as text", None),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "streamiforest", "version": version("streamiforest")},
        "security": [{}, {"token": []}],
        "paths": {key.split()[1]: {key.split()[0]: value} for key, value in operations.items()},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_content(schema: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _allow_array(schema: Any) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}
