"""Hand-made events for the sinks: one camera at 1 frame/s, so that frame n has the time n."""

from schemas.events import Assignment, Identities, Merge, Tracklet, Tracklets, Tracks


def make_tracks(time, ids, **fields):
    """A box's left edge is its track ID."""
    header = {"camera": "a", "stream": 1, "width": 64, "height": 48, "fps": 1, "scores": [0.9] * len(ids)}
    boxes = [(track_id, 0, track_id + 9, 20) for track_id in ids]
    columns = {"ids": ids, "boxes": boxes, "classes": [0] * len(ids), "origins": ["detected"] * len(ids)}
    return Tracks(**header | fields, **columns, frame_number=time, time=time, level=2)


def make_report(time, crops=(), ended_ids=(), live=False):
    tracklets = [Tracklet(crop.id, "alive", 0, [], crops=[crop]) for crop in crops]
    tracklets += [Tracklet(track_id, "ended", 0, []) for track_id in ended_ids]
    header = {"site": "site", "camera": "a", "stream": 1, "width": 64, "height": 48}
    return Tracklets(**header, live=live, time=time, frame_number=time, tracklets=tracklets)


def make_identities(time, assignments=(), merges=()):
    """`assignments` are (track ID, global ID, since), and `merges` (retired, kept)."""
    return Identities(
        site="site",
        time=time,
        assignments=[Assignment("a", track_id, global_id, 1, since) for track_id, global_id, since in assignments],
        merges=[Merge(*merge) for merge in merges],
    )


def write_events(sink, *events):
    for event in events:
        sink.write_event(event)
