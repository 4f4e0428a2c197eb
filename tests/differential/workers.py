"""Run tasks in subprocesses, so that a crash or a hang costs one network and not the run."""

import gc
import multiprocessing
import time
from multiprocessing.connection import wait
from typing import NamedTuple


class Lost(NamedTuple):
    """Stands for the rest of a task's results."""

    how: str
    crashed: bool  # or else it hung


def _serve(connection):
    while (task := connection.recv()) is not None:
        function, *arguments = task
        for result in function(*arguments):
            connection.send(result)
        connection.send(None)
        gc.collect()
        gc.freeze()  # `prepare` collects garbage, which would walk all that has been imported


class _Worker:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.task, self.heard = None, 0.0

    def stop(self):
        if self.task:
            self.process.kill()
        else:
            self.connection.send(None)
        self.process.join()
        self.connection.close()


def results_of(tasks, jobs, patience):
    """Yield (task, result) until the deque `tasks` is empty. The caller may add to it meanwhile.

    A task is a generator function and its arguments. It is given up after `patience` seconds without a result.
    """
    workers = []
    try:
        while tasks or any(each.task for each in workers):
            while len(workers) < jobs and len(tasks) > sum(not each.task for each in workers):
                workers.append(_Worker())
            for worker in workers:
                if tasks and not worker.task:
                    worker.task, worker.heard = tasks.popleft(), time.monotonic()
                    worker.connection.send(worker.task)
            busy = [each for each in workers if each.task]
            ready = wait([each.connection for each in busy], timeout=1)
            for worker in busy:
                task = worker.task
                if worker.connection in ready:
                    result = _receive(worker)
                elif time.monotonic() - worker.heard > patience:
                    result = Lost(f"no answer for {patience} seconds", crashed=False)
                else:
                    continue
                if isinstance(result, Lost):
                    worker.stop()
                    workers.remove(worker)
                if result is None:
                    worker.task = None
                else:
                    yield task, result
    finally:
        for worker in workers:
            worker.stop()


def _receive(worker):
    try:
        result, worker.heard = worker.connection.recv(), time.monotonic()
    except (EOFError, ConnectionError):
        worker.process.join()
        return Lost(f"the process ended with code {worker.process.exitcode}", crashed=True)
    return result
