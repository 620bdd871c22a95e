"""The command line, its configuration, and the two runners."""

import os

# OpenBLAS reads this when numpy loads it. Our matrices are small, and its threads would spin on cores that decoding and
# inference need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Frames are already processed in parallel, so OpenCV's own threads would only add their synchronization.
os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
