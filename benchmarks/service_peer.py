"""The peer of benchmarks.service_speed: FastAPI around River's HalfSpaceTrees, with no durability.

The handler is a coroutine and the access log is off, which is FastAPI's fastest plain form.
"""

from typing import Any

import uvicorn
from fastapi import FastAPI
from river import anomaly, preprocessing

app = FastAPI()
model = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=0)


def score_event(event):
    features = {
        "amount": event["amount"],
        "quantity": event["quantity"],
        "lat": event["geo"]["lat"],
        "lon": event["geo"]["lon"],
        "age": event["device"]["age"],
    }
    score = model.score_one(features)
    model.learn_one(features)
    return {"score": score, "is_anomaly": score > 0.9}


@app.post("/v1/events")
async def post_events(body: dict[str, Any] | list[dict[str, Any]]) -> Any:
    return list(map(score_event, body)) if isinstance(body, list) else score_event(body)


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=0, access_log=False)
