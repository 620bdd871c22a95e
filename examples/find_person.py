"""Lists the tracks that share a track's global ID. Usage: python find_person.py CAMERA TRACK_ID HOST:PORT [PREFIX]"""

import sys
from collections import Counter, defaultdict

import msgpack
from kafka import KafkaConsumer

query_key = (sys.argv[1], int(sys.argv[2]))
prefix = sys.argv[4] if len(sys.argv) > 4 else ""
consumer = KafkaConsumer(
    f"{prefix}tracklets",
    f"{prefix}identities",
    bootstrap_servers=sys.argv[3],
    isolation_level="read_committed",
    auto_offset_reset="earliest",
    consumer_timeout_ms=3000,
)

# These three are keyed by (camera, track ID).
timestamps = defaultdict(list)
crop_counts = Counter()
global_ids = {}  # (site, global ID)
end_offsets = None

for record in consumer:
    event = msgpack.unpackb(record.value)
    for tracklet in event.get("tracklets", []):
        timestamps[event["camera"], tracklet["id"]] += [point[0] for point in tracklet["points"]]
        crop_counts[event["camera"], tracklet["id"]] += len(tracklet["crops"])  # each has a "jpeg"
    for merge in event.get("merges", []):
        retired_id = (event["site"], merge["retired"])
        global_ids |= {key: (event["site"], merge["kept"]) for key, value in global_ids.items() if value == retired_id}
    for assignment in event.get("assignments", []):
        global_ids[assignment["camera"], assignment["track"]] = (event["site"], assignment["global_id"])

    # The topics of a running site never end, so stop at the offsets that they had at the start.
    end_offsets = end_offsets or consumer.end_offsets(list(consumer.assignment()))
    if all(consumer.position(partition) >= offset for partition, offset in end_offsets.items()):
        break

if query_key not in global_ids:
    sys.exit(f"track {query_key[1]} of camera {query_key[0]} has no global ID")
for key, global_id in sorted(global_ids.items()):
    if global_id == global_ids[query_key] and (times := timestamps[key]):
        print(f"{key[0]}: track {key[1]}, from {min(times):.1f} to {max(times):.1f} s, {crop_counts[key]} crops")
