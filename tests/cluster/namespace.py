"""A network namespace that has only loopback. Ray is started nowhere else.

`python -m tests.cluster.namespace SCRIPT ARGUMENTS` runs a script in one. With no script, it runs the functions that
`Namespace` sends it.
"""

import fcntl
import os
import pickle
import runpy
import signal
import socket
import struct
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SET_FLAGS, _UP = 0x8914, 1


def obstacle():
    """Why no namespace can be made here, or None."""
    try:
        tried = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return tried.stderr.strip() or "unshare failed" if tried.returncode else None


def command(*arguments):
    return [*_UNSHARE, sys.executable, "-m", "tests.cluster.namespace", *map(str, arguments)]


def inside():
    """Whether this process is in a namespace that `command` made."""
    return os.environ.get("PLAIT_TEST_NAMESPACE") == _of("self")


def _of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def members(name=None):
    """The other living processes in this namespace, all of which it started."""
    assert name or inside()
    name, found = name or _of("self"), []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid != os.getpid() and _of(process.pid) == name and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def named(text):
    """The members whose program, or title, has this text."""
    found = []
    for process in members():
        with suppress(psutil.Error):
            if text in " ".join(process.cmdline()[:1]):
                found.append(process)
    return found


def unroutable():
    """How often anything here has tried to send or connect beyond loopback, by the kernel's own counts."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6").read_text().split() if Path("/proc/net/snmp6").exists() else []
    return int(values[names.index("OutNoRoutes")]) + (int(six[six.index("Ip6OutNoRoutes") + 1]) if six else 0)


def _end(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class Namespace:
    """Calling it with a module's function and its arguments runs that inside, in one lasting process."""

    def __init__(self):
        self._process = subprocess.Popen(command(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)
        self._name = pickle.load(self._process.stdout)
        assert self._name != _of("self")

    def __call__(self, function, *arguments):
        pickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()
        failure, result = pickle.load(self._process.stdout)
        assert failure is None, failure
        return result

    def close(self):
        _end(members(self._name))
        self._process.communicate()


def _overdue(*_):
    raise TimeoutError("the test hangs")


def _answer_calls():
    results = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    results.write(pickle.dumps(_of("self")))
    signal.signal(signal.SIGALRM, _overdue)
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        signal.alarm(240)
        try:
            outcome = None, function(*arguments)
        except BaseException:
            outcome = traceback.format_exc(), None
        signal.alarm(0)
        results.write(pickle.dumps(outcome))


def _main():
    assert not any(interface.isup for interface in psutil.net_if_stats().values()), "this is no new namespace"
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ["PLAIT_TEST_NAMESPACE"] = _of("self")
    try:
        if len(sys.argv) == 1:
            _answer_calls()
        else:
            del sys.argv[0]
            sys.path.insert(0, str(Path(sys.argv[0]).parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        _end(members())


if __name__ == "__main__":
    _main()
