"""The prior odds of a hand-over, and what earlier transitions add to them."""

import numpy as np
import pytest

from trackcore.identity.transitions import Arrival, Departures, TransitionModel

_INTERIOR_POSITION = (0.5, 0.3, 0.1, 0.56)


def compute_odds_after_transition(time):
    """Return the prior odds of a route between two image centres at 20 s, given another arrival by it at `time`."""
    model = TransitionModel()
    model.add_report("b", 0)
    model.add_arrival("b", Arrival(time, _INTERIOR_POSITION, 0.5, "a", _INTERIOR_POSITION, absence=2))
    departures = Departures(np.array(["a"], object), np.array([_INTERIOR_POSITION]), np.array([2.0]))
    return model.compute_prior_odds("b", Arrival(20, _INTERIOR_POSITION), departures, travel_times={}).item()


@pytest.mark.parametrize(("time", "min_odds", "max_odds"), [(10, 0.2, 1), (20.1, 0, 0.02)])
def test_prior_odds_rise_only_with_an_earlier_transition(time, min_odds, max_odds):
    assert min_odds < compute_odds_after_transition(time) < max_odds
