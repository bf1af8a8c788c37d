"""Learn from history and save the state, so that a service can score its first event."""

import random

from streamiforest import Detector


def generate_request(rng):
    return {
        "route": rng.choice(["/search", "/cart", "/checkout"]),
        "status": "ok",
        "latency_ms": round(rng.lognormvariate(4, 0.3)),
        "response": {"bytes": round(rng.gauss(5000, 600))},
    }


def main():
    rng = random.Random(0)

    # Ahead of time. History may also be a pandas or Polars frame.
    detector = Detector(alert_rate=0.005)
    detector.process_many([generate_request(rng) for _ in range(10_000)])
    detector.save("requests.state")

    # In the service. The settings come back with the state, and there is no warm-up.
    detector = Detector.load("requests.state")
    live_events = [
        generate_request(rng) | {"latency_ms": 2400},
        generate_request(rng),
        generate_request(rng) | {"status": "timeout"},
        generate_request(rng) | {"response": {}},
    ]
    verdicts = [detector.process_one(event) for event in live_events]
    for verdict in verdicts:
        summary = f"ALERT: {verdict.reasons[0].text}" if verdict.is_anomaly else "normal"
        print(f"score {verdict.score:.2f}  {summary}")
    return verdicts


if __name__ == "__main__":
    main()
