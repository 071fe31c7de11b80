"""Hand tasks to the user's `dask.distributed` client, if there is one."""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""glibc's numbers for these options."""


def active_client() -> Any:
    """Return the default client, or `None`. Whoever has one has imported dask already."""
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None


def thread_count(client: Any) -> int:
    """Return the threads of all workers."""
    return int(sum(client.nthreads().values()))


def run_on(client: Any, task: Callable[[Any, Any], Any], shared: Any, items: Iterable[Any]) -> Iterator[Any]:
    """Yield `task(shared, item)` in order, with only a few items under way at a time."""
    import cloudpickle

    def submit(*call: Any) -> Any:
        with warnings.catch_warnings():
            # Scattered data would die with its worker. Data in the graph lets dask redo what is lost.
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(*call, pure=False)

    common, pending = submit(bytes, cloudpickle.dumps(shared)), deque[Any]()
    window = 2 * max(thread_count(client), 1)
    try:
        for item in items:
            pending.append(submit(_run, task, common, cloudpickle.dumps(item)))
            if len(pending) > window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        client.cancel([*pending, common])


# Plain pickles give the kernels aligned, writable arrays, which dask's own transfers need not.
_load_shared = lru_cache(1)(pickle.loads)


def _run(task: Callable[[Any, Any], Any], shared: bytes, item: bytes) -> Any:
    with _reusing_memory():
        return task(_load_shared(shared), pickle.loads(item))


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Suspend dask's setting that returns each freed array to the system, which slows NumPy by half."""
    setting = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not setting.isdigit() or sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "mallopt"):
        yield
        return
    libc.mallopt(_TRIM_THRESHOLD, 2**28)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, int(setting))
        libc.mallopt(_MMAP_THRESHOLD, 2**17)
