"""Running `pannier` as a person would: in a pipeline, or on a terminal."""

import contextlib
import os
import pty
import re
import select
import subprocess
import termios
from dataclasses import dataclass
from functools import partial

from tests.support.processes import wait_until
from tests.support.server import PANNIER

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


@dataclass
class Shell:
    env: dict

    def __call__(self, *arguments, code=0, input="", cwd=None, **variables):
        done = subprocess.run(
            [*PANNIER, *map(str, arguments)],
            env=self.env | variables,
            input=input,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        assert "\x1b" not in done.stderr
        return done

    def fails(self, *arguments, code=1, **more):
        """The one line of a failure."""
        done = self(*arguments, code=code, **more)
        (line,) = done.stderr.splitlines()
        assert line.startswith("Error: ")
        return line

    @contextlib.contextmanager
    def start(self, *arguments, **streams):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*PANNIER, *map(str, arguments)]
        with subprocess.Popen(command, **{"env": self.env, **pipes, **streams}) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.contextmanager
    def on_terminal(self, *arguments, width=100):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (30, width))
        env = {k: v for k, v in self.env.items() if k not in ("COLUMNS", "LINES")}
        env |= {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        login = partial(os.login_tty, 0)
        with (
            os.fdopen(ours, "r+b", buffering=0) as screen,
            self.start(*arguments, env=env, preexec_fn=login, **streams) as process,
        ):
            os.close(theirs)
            yield Terminal(process, screen)


class Terminal:
    def __init__(self, process, screen):
        self.process = process
        self.raw = b""
        self._screen = screen
        self._seen = 0

    @property
    def text(self):
        return _ESCAPE.sub("", self.raw.decode(errors="replace"))

    def press(self, keys):
        self._screen.write(keys.encode())

    def enter(self, line):
        self.expect("Send a message")
        self.press(line + "\r")

    def expect(self, pattern):
        """Wait for `pattern` to appear after the last thing expected."""

        def search():
            is_open = self._read()
            match = re.compile(pattern).search(self.text, self._seen)
            assert match or is_open, f"{pattern!r} never came:\n{self.text}"
            return match

        match = wait_until(search, f"the terminal shows {pattern!r}", 120)
        self._seen = match.end()
        return match

    def finish(self):
        wait_until(lambda: not self._read() or self.process.poll() is not None, "the command ends")
        self._read()
        return self.process.wait()

    def _read(self):
        """Take in what has been printed. False once the command has closed the terminal."""
        while select.select([self._screen], [], [], 0)[0]:
            try:
                piece = self._screen.read(1 << 16)
            except OSError:
                piece = b""
            if not piece:
                return False
            self.raw += piece
        return True
