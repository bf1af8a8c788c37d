"""Watch a fleet of hosts, each against its own baseline, and page once for each incident."""

import random
from datetime import datetime, timedelta

from streamiforest import Detector

TYPICAL_CPU = {"web-1": 20, "web-2": 25, "cache-1": 10, "db-1": 55, "batch-1": 85}
START_TIME = datetime(2025, 3, 3)
FAULT_MINUTES = range(2400, 2430)  # For half an hour web-2 is as busy as batch-1 always is.


def generate_readings():
    rng = random.Random(0)
    for minute in range(2880):
        for host, cpu in TYPICAL_CPU.items():
            if host == "web-2" and minute in FAULT_MINUTES:
                cpu = TYPICAL_CPU["batch-1"]
            yield {
                "time": START_TIME + timedelta(minutes=minute),
                "host": host,
                "cpu": round(rng.gauss(cpu, 3), 1),
                "memory": round(rng.gauss(60, 4), 1),
                "disk": {"wait_ms": round(rng.lognormvariate(1, 0.3), 2)},
            }


def main():
    # 7,200 readings a day at this rate give one or two false alerts a day.
    detector = Detector(by="host", time="time", alert_rate=0.0002)
    pages = []
    for reading in generate_readings():
        verdict = detector.process_one(reading)
        if verdict.severity:  # Zero for alerts that only continue an incident.
            pages.append((reading, verdict))
            print(
                f"{reading['time']}  {reading['host']:8} incident {verdict.incident:<3}"
                f"severity {verdict.severity:.2f}  {verdict.reasons[0].text}"
            )
    return pages


if __name__ == "__main__":
    main()
