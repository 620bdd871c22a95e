"""Prints final tracks. Usage: python read_tracks.py HOST:PORT [TOPIC]"""

import sys

import msgpack
from kafka import KafkaConsumer

bootstrap = sys.argv[1]
topic = sys.argv[2] if len(sys.argv) > 2 else "tracks"
consumer = KafkaConsumer(
    topic, bootstrap_servers=bootstrap, isolation_level="read_committed", auto_offset_reset="earliest"
)

for record in consumer:
    event = msgpack.unpackb(record.value)
    if event["type"] == "tracks":
        print(event["camera"], event["number"], dict(zip(event["ids"], event["boxes"], strict=True)))
