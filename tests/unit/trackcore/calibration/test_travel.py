"""Travel times between two views of one street, with 11 m unseen between them."""

import numpy as np
import pytest

from tests.support.walkers import Camera, create_commuters
from trackcore.calibration.site import calibrate_site
from trackcore.calibration.travel import Passages, estimate_travel_time

STREET = {"west": Camera((0, -8, 3), focal_length=1250), "east": Camera((20, -8, 3), (20, 0), focal_length=1250)}


def create_passages(times):
    return Passages(0.0, 1200.0, times, times, np.zeros((len(times), 0)))


@pytest.mark.parametrize(("commuter_count", "has_embeddings"), [(15, False), (120, True)])
def test_calibrate_site_people_walking_east_gives_that_travel_time(commuter_count, has_embeddings):
    walkers = create_commuters(2, commuter_count, 300, -6, 26)
    tracks = {
        name: camera.record_tracks(walkers, 300, has_embeddings=has_embeddings) for name, camera in STREET.items()
    }
    calibration = calibrate_site(tracks, 10)
    assert not calibration.cameras
    assert list(calibration.travel_times) == [("west", "east")]
    travel_time = calibration.travel_times["west", "east"]
    assert 3 <= travel_time.min_seconds <= 11 / 1.5
    assert 11 / 1.0 <= travel_time.max_seconds <= 35


@pytest.mark.parametrize("seed", range(10))
def test_estimate_travel_time_unrelated_groups_in_a_shared_rush_hour_gives_none(seed):
    random = np.random.default_rng(seed)
    origin, destination = (
        create_passages(np.repeat(random.normal(600, 120, 60), 3) + random.uniform(0, 2, 180)) for _ in range(2)
    )
    assert estimate_travel_time(origin, destination, false_alarm_rate=0.01) is None
