import copy
import gc
import weakref

import numpy as np

from trackcore import create_tracker
from trackcore.kernels.jit import kernel
from trackcore.kernels.references import compile_bindable


@kernel
def add_to_totals(tables, scale):
    totals, values = tables[0]
    for row in range(len(totals)):
        totals[row] += scale * values[row, -1]
    return totals[-1]


def bind_tables(totals, values):
    return compile_bindable(add_to_totals, (np.zeros(0), np.zeros((0, 0), np.int32)), 1.0)((totals, values))


def test_bound_kernel_reads_and_writes_the_arrays():
    totals = np.zeros(2)
    add_scaled = bind_tables(totals, np.array([[1, 2, 3], [4, 5, 6]], np.int32))
    assert add_scaled(2.0) == 12
    assert totals.tolist() == [6, 12]


def test_bound_kernel_keeps_its_arrays_alive_until_it_is_deleted():
    totals = np.zeros(1)
    totals_reference = weakref.ref(totals)
    add_scaled = bind_tables(totals, np.ones((1, 1), np.int32))
    del totals
    gc.collect()
    assert totals_reference() is not None
    del add_scaled
    assert totals_reference() is None


def test_deep_copy_of_a_tracker_shares_no_state():
    tracker = create_tracker()
    tracker.update([[0, 0, 50, 100, 0.9]])
    expected_snapshot = tracker.snapshot()
    assert copy.deepcopy(tracker).update([[2, 0, 52, 100, 0.9]]).ids.tolist() == [1]
    assert tracker.snapshot() == expected_snapshot
