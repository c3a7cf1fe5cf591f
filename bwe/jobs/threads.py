"""Parallel processing of clips on the threads of one process."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from bwe.jobs import get_cpu_count

_MAX_THREADS = 16  # More threads gain little because of the GIL.
_limit_lock, _limit_stack, _limit_user_count = threading.Lock(), ExitStack(), 0


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Limit BLAS and PyTorch to one thread per call, also when bwe is used as a library.

    The limits are global, so the first caller sets them and the last one restores them.
    """
    from threadpoolctl import threadpool_limits

    global _limit_user_count
    with _limit_lock:
        if not _limit_user_count:
            _limit_stack.enter_context(threadpool_limits(1, "blas"))
            if torch := sys.modules.get("torch"):
                _limit_stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
        _limit_user_count += 1
    try:
        yield
    finally:
        with _limit_lock:
            _limit_user_count -= 1
            if not _limit_user_count:
                _limit_stack.close()


def map_in_threads[A, B](function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Yield `function(item)` for each of `items` in order, with a bounded read-ahead.

    The pool has OMP_NUM_THREADS threads, or else one per CPU. Each item runs on a single thread:
    that scales better than parallel matrix products, and the result does not depend on the number
    of CPUs.
    """
    omp_num_threads = os.environ.get("OMP_NUM_THREADS", "")
    requested_count = int(omp_num_threads) if omp_num_threads.isdecimal() else 0
    thread_count = min(requested_count or get_cpu_count(), _MAX_THREADS)
    with limit_library_threads(), ThreadPoolExecutor(thread_count) as pool:
        if thread_count == 1:
            yield from map(function, items)
            return
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
