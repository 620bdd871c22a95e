"""Lines and zones in the site file."""

import pytest

from producers.multiplexer import SourceConfig, SourceMultiplexer
from schemas.events import Frame
from trackbus.config.loader import ConfigurationError, load_configuration

CAMERA = '[cameras.door]\nsource = "sim://1/0?seconds=1&fps=10&pixels=0"\n'
LINE = "[cameras.door.lines]\nEntrance = [[0, 0.5], [1, 0.5]]\n"
ZONES = "[cameras.door.zones]\nqueue = [0.2, 0.3, 0.8, 1]\n[ground_zones]\nhall = [-5, -5, 5, 5]\n"


def load_cameras(tmp_path, text):
    (tmp_path / "site.toml").write_text(text)
    return load_configuration({}, tmp_path / "site.toml", []).cameras


def test_changed_regions_reach_later_frames_of_the_same_stream(tmp_path):
    multiplexer = SourceMultiplexer(load_cameras(tmp_path, CAMERA), SourceConfig(recorded=True))
    events = multiplexer.poll_events(4, 0)
    assert multiplexer.update_cameras(load_cameras(tmp_path, CAMERA + LINE + ZONES)) == {}
    events += multiplexer.poll_events(4, 0)
    assert all(isinstance(event, Frame) for event in events)
    assert [(event.stream, event.frame_number) for event in events] == [(events[0].stream, n) for n in range(1, 9)]
    assert events[3].calibration.regions is None
    regions = events[4].calibration.regions
    assert regions.lines == {"Entrance": ((0, 0.5), (1, 0.5))}
    assert regions.zones == {"queue": [(0.2, 0.3), (0.8, 0.3), (0.8, 1), (0.2, 1)]}
    assert regions.ground_zones == {"hall": [(-5, -5), (5, -5), (5, 5), (-5, 5)]}


def test_regions_do_not_change_the_stream_id(tmp_path):
    multiplexers = [
        SourceMultiplexer(load_cameras(tmp_path, text), SourceConfig(recorded=True))
        for text in (CAMERA, CAMERA + 'anchor = "centre"\n' + LINE + ZONES)
    ]
    assert len({multiplexer.poll_events(1, 0)[0].stream for multiplexer in multiplexers}) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[cameras.door.lines]\na = [[0, 0.5], [0, 0.5]]", "lines 'a': a line has no length"),
        ("[cameras.door.lines]\na = [[0, 150], [400, 150]]", "lines 'a'.*fractions of the frame"),
        ("[cameras.door.zones]\na = [0, 0, 0, 1]", "zones 'a': a region has no area"),
        ("[ground_zones]\na = [[0, 0], [9, 9], [9, 0], [0, 9]]", "ground_zones 'a'.*crosses itself"),
        ("[ground_zones]\na = [0, 0, nan, 1]", "ground_zones 'a'"),
        (ZONES + '[cameras.other]\nsource = "a.mp4"\nsite = "other"', "is for one site"),
    ],
)
def test_invalid_region_is_refused_with_its_name_and_cause(tmp_path, text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        load_cameras(tmp_path, CAMERA + text)
