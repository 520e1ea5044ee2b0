"""A Dask plugin for the tests. It has its own module, so that a scheduler need not import torch."""

import os
import signal

from distributed import WorkerPlugin


class KillWorkerPlugin(WorkerPlugin):
    """Kills the first worker that starts a task while it holds another task's result.

    Creating the directory `marker_path` ensures that only one worker is killed.
    """

    name = "kill-worker"

    def __init__(self, marker_path):
        self.marker_path = marker_path
        self.has_result = False

    def transition(self, key, start, finish, **_):
        if finish == "memory":
            self.has_result = True
        if finish == "executing" and self.has_result:
            try:
                self.marker_path.mkdir()
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)
