"""Filter a Kafka topic from Python: payments in, anomalies out.

python -m scripts.broker &                      # or set KAFKA_BOOTSTRAP_SERVERS
python examples/kafka_payments.py send --count 5000 --rate 5000
python examples/kafka_filter.py
"""

import os
import sys

from streamiforest import Detector
from streamiforest.kafka import KafkaWorker

topic = sys.argv[1] if len(sys.argv) > 1 else "payments"

worker = KafkaWorker(
    Detector(entities=["card"], alert_rate=0.005),
    bootstrap_servers=os.environ.get("KAFKA_BOOTSTRAP_SERVERS", "127.0.0.1:9092"),
    input=topic,
    group=f"{topic}.filter",
    anomalies=f"{topic}.anomalies",
    normal=f"{topic}.clean",
)
# A service would call run() and work until worker.stop(). A second run resumes at the commit.
worker.run(until_caught_up=True)
print(worker.totals)
