"""A run's scalars, as JSON Lines and for TensorBoard."""

import json
from typing import Any, Self

from etils import epath
from tensorboardX import SummaryWriter

from continual_jax.devices import is_writer
from continual_jax.learner import Event
from continual_jax.store import write_text

SCALARS = "scalars.jsonl"


class ScalarLog:
    """Appends events. A resumed run keeps the first `count`, which its checkpoint had covered.

    Of joined hosts only one writes.
    """

    def __init__(self, folder: epath.Path, count: int) -> None:
        self.path, self.count, self._board = folder / SCALARS, count, None
        if not is_writer():
            return
        self._lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        if self._lines and not self._lines[0].startswith('{"samples": '):
            raise ValueError(f"{self.path} is not a run's log: use another workdir")
        self._lines = self._lines[:count]
        self._board = SummaryWriter(str(folder / "tensorboard"))

    def write(self, events: list[Event]) -> None:
        self.count += len(events)
        if self._board:
            self._lines += [json.dumps(event) + "\n" for event in events]
            for event in events:
                for name in event.keys() - {"samples"}:
                    self._board.add_scalar(name, event[name], int(event["samples"]))

    def flush(self) -> int:
        """Writes the file, whole because a bucket cannot append. Returns the number of events so far."""
        if self._board:
            write_text(self.path, "".join(self._lines))
            self._board.flush()
        return self.count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._board:
            self._board.close()


def read_scalars(folder: epath.Path) -> list[Event]:
    path = folder / SCALARS
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
