import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from trackbus.runners.image_tuning import use_batch_scheduling


@pytest.mark.parametrize(
    ("initial_policy", "expected_policy"), [(os.SCHED_OTHER, os.SCHED_BATCH), (os.SCHED_IDLE, os.SCHED_IDLE)]
)
def test_batch_scheduling_reaches_new_threads_unless_the_user_chose_a_policy(initial_policy, expected_policy):
    def get_policy_of_new_thread():
        os.sched_setscheduler(0, initial_policy, os.sched_param(0))
        use_batch_scheduling()
        with ThreadPoolExecutor(1) as inner_executor:
            return inner_executor.submit(os.sched_getscheduler, 0).result()

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_policy_of_new_thread).result() == expected_policy
