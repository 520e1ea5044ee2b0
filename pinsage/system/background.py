"""Run work in other threads: one value while the caller goes on, or several parts at once."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
_THREAD_COUNT_LOCK = threading.Lock()


def defer(function: Callable[[], T], in_background: bool) -> Callable[[], T]:
    """Return a function that gives the result of `function`, which runs at most once.

    Args:
        in_background: start it now, in another thread. Otherwise it runs at the first call.
    """
    if not in_background:
        return functools.cache(function)
    return start_in_thread(function).result


def start_in_thread(function: Callable[[], T]) -> Future[T]:
    """Start `function` in a thread that ends with it."""
    executor = ThreadPoolExecutor(max_workers=1)
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future


def run_in_threads(functions: Sequence[Callable[[], T]]) -> list[T]:
    """Call each function in a thread of its own, in which torch starts no further threads.

    Torch's own threads share each operation, which gains nothing when the operations are small.
    """
    if len(functions) == 1:
        return [functions[0]()]
    barrier = threading.Barrier(len(functions) + 1)

    def call_single_threaded(function: Callable[[], T]) -> T:
        torch.get_num_threads()  # or torch would initialize this thread's count later
        torch.set_num_threads(1)
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as executor:
        with _THREAD_COUNT_LOCK:
            thread_count = torch.get_num_threads()
            try:
                futures = [executor.submit(call_single_threaded, item) for item in functions]
                barrier.wait()
            except BaseException:
                barrier.abort()
                raise
            finally:
                torch.set_num_threads(thread_count)  # the last count set is that of new threads
        return [future.result() for future in futures]
