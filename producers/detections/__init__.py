"""Reading detections that another program has written, and matching them to the frames of a source."""
