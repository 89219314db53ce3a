"""Runs the command of `keepwarm run`, and passes on its signals and its exit status.

The command stays in our process group, so the terminal and the shell treat the two as one job. A
signal to that group reaches the command by itself, but a signal to `run` alone has to be passed on.
A signal does not say which kind it is, so `run` keeps a third process in the group, and asks
whether that one got the signal too.
"""

import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import NoReturn

assert sys.platform != "win32"  # `run` says so, before it imports this

_PASSED_ON = {
    signal.Signals[f"SIG{name}"] for name in ("INT", "QUIT", "TERM", "HUP", "USR1", "USR2")
}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# Seconds. systemd and `timeout` signal one process first, and the rest just after it.
_SAME_OCCASION = 0.05

# It inherits our mask, so its signals wait until it is asked about them. It ends with its input.
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    got = asked[0] in signal.sigpending() and signal.sigwait(asked)
    os.write(1, bytes([got]))
"""


class NotStarted(Exception):
    """With the exit code that a shell would give."""

    def __init__(self, problem: str, code: int = 126) -> None:
        super().__init__(problem)
        self.code = code


class Child:
    def __init__(self, command: Sequence[str]) -> None:
        """Make it before any thread: they inherit the mask, which leaves signals to `wait`."""
        name = command[0]
        if not (os.path.exists(name) if os.sep in name else shutil.which(name, os.F_OK)):
            raise NotStarted("command not found", 127)
        self._command = list(command)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored one would be discarded
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

    def start(self, environ: Mapping[str, str]) -> None:
        try:
            self._pid = os.posix_spawnp(
                self._command[0],
                self._command,
                environ,
                setsigmask=self._mask,
                setsigdef=_IGNORED_BY_PYTHON,
            )
        except OSError as error:
            raise NotStarted(f"cannot be run: {error.strerror}") from None
        # It starts second, so that a signal which came before the command is passed on.
        # Its Python is not the virtualenv's, whose path `pkill -f keepwarm` could match.
        witness = [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS]
        self._witness = Popen(witness, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)

    def wait(self) -> int:
        """Pass signals on until it ends. Returns its exit code, or minus the fatal signal."""
        while True:
            number = signal.sigwait(_AWAITED)
            if number in _PASSED_ON and not self._has_heard(number):
                os.kill(self._pid, number)
            changed, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                with self._witness:
                    self._witness.kill()
                return os.waitstatus_to_exitcode(status)
            if changed and _in_foreground():
                # A full-screen program reads Ctrl-Z and stops itself. The shell watches only us.
                signal.raise_signal(signal.SIGTSTP)

    def _has_heard(self, number: int) -> bool:
        """Whether the signal went to our whole group, and the command is still in that."""
        time.sleep(_SAME_OCCASION)
        to_group = self._witness_got(number)
        while number in signal.sigpending():
            to_group |= self._witness_got(signal.sigwait({number}))
        with suppress(OSError):  # the command has ended, or has a session of its own
            return to_group and os.getpgid(self._pid) == os.getpgrp()
        return False

    def _witness_got(self, number: int) -> bool:
        assert self._witness.stdin
        assert self._witness.stdout
        self._witness.send_signal(signal.SIGCONT)  # it may have been stopped with the group
        with suppress(BrokenPipeError):
            self._witness.stdin.write(bytes([number]))
        return any(self._witness.stdout.read(1))


def exit_like(code: int) -> NoReturn:
    """Die by the same signal, if by one: a shell's loop goes on after a mere exit code of 130."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our memory holds keys and prompts
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    sys.exit(code if code >= 0 else 128 - code)  # a container's first process survives that


def _in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
