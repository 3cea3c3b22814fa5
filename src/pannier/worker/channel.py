"""The worker's end of its connection to the server."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator

from pannier.core.messages import FRAME_LENGTH, Answer, Question, decode_question, frame


class Channel:
    """Frames over standard input and output, which are a socket pair, or pipes on Windows."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        # Whatever native code prints must not land among the frames.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._sending = threading.Lock()

    def __iter__(self) -> Iterator[tuple[int, Question]]:
        """Questions, until the server closes the connection or dies."""
        try:
            while len(prefix := self._input.read(FRAME_LENGTH.size)) == FRAME_LENGTH.size:
                yield decode_question(self._input.read(*FRAME_LENGTH.unpack(prefix)))
        except ConnectionError:
            return

    def send(self, answers: Iterable[tuple[int, Answer]]) -> None:
        if data := b"".join(frame(call, answer) for call, answer in answers):
            with self._sending:
                self._output.write(data)
                self._output.flush()
