"""The settings of OpenCV, malloc and the scheduler for a process that works on many images at once."""

import contextlib
import ctypes
import os
import platform
import sys

import cv2

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MAX_HEAP_ALLOCATION_BYTES = 32 << 20  # glibc's limit; a 4K RGB image has 25 MB
_RETAINED_BYTES = 64 << 20  # at the top of each arena


def tune_process_for_images() -> None:
    cv2.setNumThreads(1)  # The pools work on several frames at once, so OpenCV's threads would only contend.
    _retain_freed_memory()


def use_batch_scheduling() -> None:
    """For work without a deadline. It applies to the calling thread, and to the threads that it starts afterwards.

    A thread that wakes then preempts no other, which would lose its cache and might hold the GIL.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # gVisor supports no other policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _retain_freed_memory() -> None:
    """Reuse the memory of freed images. Page faults on a new 1080p RGB image cost more than its conversion does."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_ALLOCATION_BYTES)
        mallopt(_M_TOP_PAD, _RETAINED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _RETAINED_BYTES)
