"""Forward the library's log messages from Dask workers to the client's process.

`Client.forward_logging` drops records below WARNING, outlives the client on a shared cluster, and
loops forever if a worker runs in the client's process.
"""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distributed import Client, Worker, WorkerPlugin

from pinsage.system.console import logger

PROCESS_TOKEN = uuid.uuid4().hex  # unlike a process id, it is unique across hosts


class _EventHandler(logging.Handler):
    """Publishes each record as a Dask event `(level, message)`."""

    def __init__(self, worker: Worker, topic: str) -> None:
        super().__init__()
        self.worker = worker
        self.topic = topic

    def emit(self, record: logging.LogRecord) -> None:
        self.worker.log_event(self.topic, (record.levelno, record.getMessage()))


class _ForwardingPlugin(WorkerPlugin):
    """Installs an `_EventHandler` on each worker, including those that start later."""

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.client_token = PROCESS_TOKEN

    def setup(self, worker: Worker) -> None:
        self.handler = _EventHandler(worker, self.topic)
        if self.client_token != PROCESS_TOKEN:  # otherwise the worker shares the client's logger
            logger.setLevel(logging.INFO)
            logger.addHandler(self.handler)

    def teardown(self, worker: Worker) -> None:
        logger.removeHandler(self.handler)


def _log_event(event: tuple[float, tuple[int, str]]) -> None:
    _, (level, message) = event
    logger.log(level, "%s", message)


@contextmanager
def forward_worker_logs(client: Client) -> Iterator[None]:
    """Log in this process what the library logs on the workers of `client`, from level INFO up."""
    topic = f"pinsage-log-{client.id}"
    client.subscribe_topic(topic, _log_event)
    client.register_plugin(_ForwardingPlugin(topic), name=topic)
    try:
        yield
    finally:
        with suppress(OSError):  # the connection may be lost already
            client.unregister_worker_plugin(topic)
