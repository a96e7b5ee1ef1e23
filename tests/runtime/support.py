"""Helpers for tests that need outside tools or other processes."""

import multiprocessing
import os
import pickle
import traceback

import pytest
import torch

NOBODY = 65534


def require(condition, reason):
    """Skips the test unless `condition` holds. In CI, which installs everything, it fails."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def give_up_root():
    """Makes file permissions bind this process."""
    if os.geteuid() == 0:
        os.setgid(NOBODY)
        os.setuid(NOBODY)


class Child:
    """Calls `function` in a forked process, which spares importing torch again."""

    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self._receiver, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=self._main, args=(function, sender), daemon=True)
        self.process.start()
        sender.close()

    def result(self):
        """Returns or raises what the function did."""
        if not self._receiver.poll(timeout=300):
            self.process.kill()
            pytest.fail("the child process hangs")
        value, error = pickle.loads(self._receiver.recv_bytes())
        self.process.join()
        if error is not None:
            raise error
        return value

    @staticmethod
    def _main(function, sender):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        multiprocessing.current_process().daemon = False  # or it could start no processes
        try:
            outcome = function(), None
        except Exception as error:
            error.add_note(f"In the child process:\n{traceback.format_exc()}")
            outcome = None, error
        except pytest.fail.Exception:
            outcome = None, AssertionError(traceback.format_exc())
        sender.send_bytes(pickle.dumps(outcome))
