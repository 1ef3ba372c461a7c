"""A thread with a deep stack. llguidance recurses through a schema, and a chain of `$ref` can overflow a usual one."""

import threading
from concurrent.futures import ThreadPoolExecutor

STACK_BYTES = 256 * 2**20  # Several times what the largest grammar allowed needs. Only what is used is touched.


def deep_thread() -> ThreadPoolExecutor:
    usual = threading.stack_size(STACK_BYTES)
    executor = ThreadPoolExecutor(1)
    executor.submit(int).result()  # Starts the thread.
    threading.stack_size(usual)
    return executor
