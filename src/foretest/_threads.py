"""The one level of parallelism: a pool of threads, with BLAS held to one thread each."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from foretest._cluster import active_client, run_on

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Threads:
    """A running pool. Tasks must not start tasks of their own."""

    pool: ThreadPoolExecutor
    count: int
    cluster: Any = None
    """The user's dask client, to which `spread` sends its tasks."""

    def map(self, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Run `task` on each item and return the results in order."""
        return list(self.pool.map(task, items))

    def spread(
        self, task: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `task(shared, item)` in order, from dask's workers if there are any."""
        return (
            run_on(self.cluster, task, shared, items)
            if self.cluster
            else self.pool.map(partial(task, shared), items)
        )

    def ranges(self, length: int) -> list[tuple[int, int]]:
        """Cut `range(length)` into one piece for each thread."""
        return [(length * i // self.count, length * (i + 1) // self.count) for i in range(self.count)]


@cache
def _native_pools() -> ThreadpoolController:
    # Finding the loaded libraries takes longer than testing a small slide.
    return ThreadpoolController()


def _thread_count(n_jobs: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if n_jobs is None:
        return cores
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs={n_jobs!r}: pass a number of threads, or None or -1 for all cores.")
    return int(n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs))


@contextmanager
def threads(n_jobs: int | None, *, is_local: bool = False) -> Iterator[Threads]:
    """Open a pool. Ctrl-C or an error drops the tasks that have not started."""
    count = _thread_count(n_jobs)
    pool = ThreadPoolExecutor(count, thread_name_prefix="foretest")
    with _native_pools().limit(limits=1, user_api="blas"):
        try:
            yield Threads(pool, count, None if is_local else active_client())
        finally:
            pool.shutdown(cancel_futures=True)
