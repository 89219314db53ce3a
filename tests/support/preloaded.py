"""A `python` that starts with the SDKs and keepwarm's dependencies already imported.

Importing them takes seconds, which is most of the time of a test that starts a program. So a server
imports them once, and forks for each program. The program gets the arguments, environment, folder
and standard streams of its command, imports keepwarm afresh, and exits as any other does.

Use `sys.executable` instead where a test is about imports, signals, terminals, the locale or the
hash seed: the program is a child of the server, and inherits those from it.
"""

import gc
import importlib
import marshal
import os
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import types
from contextlib import suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

MODULES = """
    aiohttp.web anthropic click genai_prices.data openai.resources.chat rich.console
    sqlalchemy.dialects.sqlite
"""
# Stands in for the program: hands the command to the server, and ends with the program's status.
COMMAND = """
import marshal, os, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd())))
server.shutdown(socket.SHUT_WR)
sys.exit(int(server.recv(16)))
"""


def python():
    """The path of a program that takes `-c CODE`, `-m MODULE` or a script, and its arguments."""
    return _started()[0]


def install(folder):
    """Make a folder for `PATH`, in which `python`, `keepwarm` and `pytest` start preloaded."""
    folder.mkdir()
    for name in "python", "python3":
        _write_script(folder / name, python())
    for name in "keepwarm", "pytest":
        _write_script(folder / name, python(), str(Path(sys.executable).with_name(name)))
    return folder


def _write_script(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)


@cache
def _started():
    folder = Path(tempfile.mkdtemp())
    program, address = folder / "python", str(folder / "socket")
    _write_script(program, sys.executable, "-I", "-S", "-c", COMMAND, address)
    server = subprocess.Popen(
        [sys.executable, "-P", __file__, address],
        env={name: os.environ[name] for name in os.environ.keys() & {"SSL_CERT_FILE"}},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert server.stdout.readline(), "The server of preloaded programs did not start."
    return str(program), server


def _serve(address):
    """Returns only in a program's own process, with its arguments."""
    gc.disable()
    for name in MODULES.split():
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(flush=True)
        while sys.stdin not in wait([listener, sys.stdin]):  # which closes when the tests end
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            with listener.accept()[0] as caller:
                if os.fork() == 0:
                    listener.close()
                    return _start_program(caller)
    shutil.rmtree(Path(address).parent)
    return os.killpg(0, signal.SIGKILL)  # the server, and any program that hangs


def _start_program(caller):
    if program := os.fork():
        caller.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
        os._exit(0)
    for number, stream in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with caller.makefile("rb") as rest:
        arguments, environment, folder = marshal.loads(rest.read())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


def _run(first, *rest):
    home = os.getcwd() if first in ("-c", "-m") else str(Path(first).resolve().parent)
    sys.path[:0] = [home, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        sys.argv, code = [first, *rest[1:]], compile(rest[0], "<string>", "exec")
    else:
        main.__file__ = os.path.abspath(first)
        sys.argv, code = [first, *rest], compile(Path(first).read_bytes(), main.__file__, "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    _run(*_serve(sys.argv[1]))
