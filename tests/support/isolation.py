"""Running a command in namespaces of its own: only loopback, private mounts, no survivors."""

import os
import socket
import subprocess
from pathlib import Path

import psutil

# The shell stays as process 1, to reap orphans. When it ends, the kernel ends all the rest.
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SHELL = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
_MARK = "ISOLATED_FROM"


def run_isolated(command, **arguments):
    as_root = ["--map-root-user"] if os.geteuid() else []
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env[_MARK] = _mount_namespace()
    return subprocess.run([*_UNSHARE, *as_root, *_SHELL, *command], env=env, **arguments)


def is_isolated():
    has_own_mounts = os.environ.get(_MARK) not in (None, _mount_namespace())
    return has_own_mounts and [name for _, name in socket.if_nameindex()] == ["lo"]


def other_processes():
    """Everything alive in the namespace but this process and its shell, orphans included."""
    assert is_isolated()
    return [
        process
        for process in psutil.process_iter(["status", "cmdline"])
        if process.pid not in (1, os.getpid()) and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def _mount_namespace():
    return str(Path("/proc/self/ns/mnt").readlink())
