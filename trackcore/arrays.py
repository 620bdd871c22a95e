"""The array type. It is apart from the kernels so that a module can name it without loading numba."""

from typing import Any

import numpy as np

type Array = np.ndarray[Any, np.dtype[Any]]
