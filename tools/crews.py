"""Processes that share one GPU, each with a job of its own."""

import contextlib
import fcntl
import itertools
import os
import signal
import time
import traceback
from concurrent import futures
from pathlib import Path


class Permits:
    """A semaphore made of file locks, so that a process that is killed gives its permit back."""

    def __init__(self, folder, count):
        self._paths, self._held = [Path(folder, str(number)) for number in range(count)], None
        self.waited = 0.0

    def acquire(self):
        start = time.perf_counter()
        for path in itertools.cycle(self._paths) if self._held is None else ():
            file = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._held = file
                break
            os.close(file)
            time.sleep(0.005)
        self.waited += time.perf_counter() - start

    def release(self):
        if self._held is not None:
            fcntl.flock(self._held, fcntl.LOCK_UN)
            os.close(self._held)
            self._held = None


class Crew(contextlib.AbstractContextManager):
    """A process for each name. One that fails or takes too long is ended, and the others go on."""

    def __init__(self, names, new_pool):
        self._pools = {name: new_pool() for name in names}
        self._ids = {name: pool.submit(os.getpid) for name, pool in self._pools.items()}
        self.failures = {}

    def in_turn(self, seconds, function, *arguments):
        """Yields each name, with what `function(name, *arguments)` returned in its process."""
        for name in list(self._pools):
            yield from self._call([name], seconds, function, arguments)

    def at_once(self, seconds, function, *arguments):
        return self._call(list(self._pools), seconds, function, arguments)

    def __exit__(self, *_):
        self._end(list(self._pools))

    def _call(self, names, seconds, function, arguments):
        end, calls = time.monotonic() + seconds, {}
        for name in names:
            with self._noting_failure(name):
                calls[name] = self._pools[name].submit(function, name, *arguments)
        while calls:
            time.sleep(0.005)
            is_late = time.monotonic() > end
            for name in [name for name, call in calls.items() if call.done() or is_late]:
                with self._noting_failure(name):
                    returned = calls.pop(name).result(0)
                if name not in self.failures:
                    yield name, returned

    @contextlib.contextmanager
    def _noting_failure(self, name):
        try:
            yield
        except Exception as error:
            is_late = isinstance(error, futures.TimeoutError)
            self.failures[name] = "took too long" if is_late else repr(error)
            print(
                f"\n== {name}:", "took too long" if is_late else traceback.format_exc(), flush=True
            )
            self._end([name])

    def _end(self, names):
        """Returns once the processes are gone, and their GPU memory with them."""
        for name in names:
            with contextlib.suppress(ProcessLookupError, futures.BrokenExecutor):
                if (process := self._ids[name].result()) != os.getpid():  # a pool of threads
                    os.kill(process, signal.SIGKILL)
        for name in names:
            self._pools.pop(name).shutdown()
