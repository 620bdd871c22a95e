"""The numba decorators that compile the tracking core."""

from collections.abc import Callable
from typing import Any, cast

type Record = Any  # one row of a structured array; inside a kernel, a pointer to it

_is_compilation_enabled = True


def disable_compilation() -> None:
    """Leave the kernels that are imported from now on as Python functions, so that numba is never loaded.

    It is for a process that exits after a few calls, which take less time than loading numba does.
    """
    global _is_compilation_enabled
    _is_compilation_enabled = False


def _jit[F: Callable[..., Any]](function: F, **options: object) -> F:
    if not _is_compilation_enabled:
        return function
    import numba

    from trackcore.kernels import simd_lowering  # noqa: F401

    return cast(F, numba.njit(function, cache=True, error_model="numpy", **options))


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile on the first call and cache on disk. fastmath is off, because a replay must repeat bit for bit.

    Reference counting is off, since it would take a third of a frame's time. So the function cannot allocate arrays,
    and must not return one, even in a tuple: a caller that counts references would free it.
    numba detects edits to a kernel's own file only. After editing a kernel that others call, delete `__pycache__`.
    """
    return _jit(function, _nrt=False, forceinline=True)


def noinline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, for a large function: a copy in each caller would multiply the compile time."""
    return _jit(function, _nrt=False)


def allocating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that allocates arrays, or receives them from a kernel that does."""
    return _jit(function, _nrt=True)


def concurrent_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `allocating_kernel`, and release the GIL. That pays only for a long call: taking it back can be a wait."""
    return _jit(function, _nrt=True, nogil=True)


def summing_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel whose sums may be reassociated for SIMD. It repeats bit for bit on the same processor type."""
    return _jit(function, _nrt=False, fastmath={"reassoc"})


def compile_unchecked[R](function: Callable[..., R], *example_arguments: object) -> Callable[..., R]:
    """Return a kernel's entry point for exactly the types and layouts of `example_arguments`, without type dispatch."""
    import numba

    return cast(Any, function).compile(tuple(map(numba.typeof, example_arguments)))
