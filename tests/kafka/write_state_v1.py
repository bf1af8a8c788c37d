"""Records a format 1 state topic. Run it with the release that wrote format 1 on PYTHONPATH.

    python tests/kafka/write_state_v1.py HOST:PORT

It creates the topics `payments`, `scored` and `fraud.streamiforest-state` on that broker.
"""

import base64
import gzip
import json
import random
import sys
from pathlib import Path

import kafka

from streamiforest import Detector
from streamiforest.kafka import KafkaWorker

SETTINGS = {"entities": ["card"], "window": 256, "n_trees": 10, "sample_size": 64}
STATE_TOPIC = "fraud.streamiforest-state"
SNAPSHOT_OFFSET = 500


def main(address):
    rng = random.Random(0)
    events = [
        {"card": f"card-{rng.randrange(10)}", "amount": round(rng.lognormvariate(3, 0.3), 2)}
        for _ in range(SNAPSHOT_OFFSET + 100)
    ]
    # A low size limit splits the snapshot into several chunks.
    state_config = {"cleanup.policy": "compact", "max.message.bytes": "60000"}
    with kafka.KafkaAdminClient(bootstrap_servers=address) as admin:
        admin.create_topics({"payments": {}, STATE_TOPIC: {"configs": state_config}})
    with kafka.KafkaProducer(bootstrap_servers=address) as producer:
        for event in events[:SNAPSHOT_OFFSET]:
            producer.send("payments", json.dumps(event).encode())
    topics = {"input": "payments", "scored": "scored", "group": "fraud"}
    KafkaWorker(Detector(**SETTINGS), bootstrap_servers=address, **topics).run(until_caught_up=True)
    options = {"auto_offset_reset": "earliest", "consumer_timeout_ms": 10_000}
    with kafka.KafkaConsumer(STATE_TOPIC, bootstrap_servers=address, **options) as consumer:
        records = [
            [record.key.decode(), record.value and base64.b64encode(record.value).decode()]
            for record in consumer
        ]
    fixture = {"settings": SETTINGS, "offset": SNAPSHOT_OFFSET, "events": events, "state": records}
    path = Path(__file__).parent / "fixtures" / "state_v1.json.gz"
    path.write_bytes(gzip.compress(json.dumps(fixture).encode(), mtime=0))


if __name__ == "__main__":
    main(sys.argv[1])
