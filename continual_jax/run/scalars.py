"""A run's scalars, as JSON Lines and for TensorBoard."""

import json
from typing import Any, Self

import numpy as np
from etils import epath
from tensorboardX import SummaryWriter

from continual_jax.devices import is_writer
from continual_jax.method import Info
from continual_jax.storage.files import write_text

SCALARS = "scalars.jsonl"
#: Named scalars, and the number of samples seen.
Event = dict[str, float]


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

    def write(self, samples: int, info: Info) -> None:
        """Logs each row of `info`, less its gaps, at `samples` unless it has such a column itself."""
        columns = (np.ravel(values).tolist() for values in info.values())
        rows = (
            {k: v for k, v in zip(info, row, strict=True) if np.isfinite(v)}
            for row in zip(*columns, strict=True)
        )
        events = [{"samples": samples} | row for row in rows if row.keys() - {"samples"}]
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
