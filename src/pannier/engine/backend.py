"""All that the engine needs from llama.cpp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]


class Traits(Protocol):
    cells: int
    sequences: int
    batch: int
    # Rows of logits that one step may ask for.
    outputs: int
    # Width of the sliding attention window, or 0.
    window: int
    # Recurrent state has no past: it cannot be cut back, only restored from a checkpoint.
    recurrent: bool
    can_shift: bool


class Span(NamedTuple):
    """Consecutive tokens of one sequence. The last `outputs` of them give logits."""

    sequence: int
    position: int
    tokens: Sequence[int]
    outputs: int


class State(Protocol):
    """A copy of a sequence's memory, held in host RAM."""

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Image:
    """An image, or one tile of it. Under M-RoPE it advances fewer positions than it takes cells."""

    start: int
    cells: int
    positions: int
    source: Any

    @property
    def end(self) -> int:
        return self.start + self.cells


class Backend(Traits, Protocol):
    def decode(self, spans: Sequence[Span]) -> Floats:
        """Run one step. The rows follow the spans' order, and are valid until the next step."""

    def clear(self, sequence: int) -> None: ...

    def trim(self, sequence: int, position: int) -> None:
        """Forget `position` and all after it."""

    def first_position(self, sequence: int) -> int:
        """The oldest position that a sliding window still holds."""

    def fork(self, source: int, target: int, position: int) -> None:
        """Share the cells before `position` with an empty sequence."""

    def shift(self, sequence: int, start: int, count: int) -> None:
        """Forget `count` positions from `start`, and move the later ones down."""

    def state_size(self, sequence: int, partial: bool) -> int: ...

    def save(self, sequence: int, partial: bool) -> State:
        """A partial state is only the sliding-window or recurrent part."""

    def restore(self, sequence: int, state: Any, partial: bool) -> bool: ...


class Vision(Protocol):
    def decode_image(self, sequence: int, position: int, source: Any) -> None: ...


class Vocabulary(Protocol):
    size: int

    @property
    def ends(self) -> frozenset[int]:
        """Tokens that end a reply."""

    def piece(self, token: int) -> bytes: ...
