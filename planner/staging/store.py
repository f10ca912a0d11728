"""Holds the features of a data set, in memory or in temporary files."""

import errno
import math
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO, Any

import jax
import numpy as np
from numpy.typing import NDArray


class Store:
    """Examples are added in order. Making one on disk, or adding to it, may raise `OSError`."""

    def __init__(self, features: Sequence[jax.ShapeDtypeStruct], count: int, on_disk: bool) -> None:
        self.filled = 0
        self._files: list[IO[bytes]] = []
        shapes = [((count, *each.shape), each.dtype) for each in features]
        if not on_disk:
            self._arrays = [np.empty(*each) for each in shapes]
            return
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
        # Checkpoints and other programs need room too.
        if sum(sizes) > 0.9 * shutil.disk_usage(tempfile.gettempdir()).free:
            raise OSError(errno.ENOSPC, "the disk is too full")
        weakref.finalize(self, _close, self._files)
        self._arrays = list(map(self._mapped, sizes, shapes))

    @property
    def is_on_disk(self) -> bool:
        return bool(self._files)

    def append(self, features: Sequence[NDArray[Any]]) -> None:
        start, stop = self.filled, self.filled + len(features[0])
        for k, (array, rows) in enumerate(zip(self._arrays, features, strict=True)):
            if self._files:
                # On a full disk this raises, where a write through the map would kill the process.
                self._files[k].seek(start * rows[0].nbytes)
                unwritten = memoryview(rows.tobytes())
                while unwritten:
                    unwritten = unwritten[self._files[k].write(unwritten) :]
            else:
                array[start:stop] = rows
        self.filled = stop

    def take(self, rows: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        return tuple(array[rows] for array in self._arrays)

    def _mapped(self, nbytes: int, layout: tuple[Any, Any]) -> NDArray[Any]:
        """The file has no name, so it goes with the process however that ends."""
        file = tempfile.TemporaryFile(prefix="planner-cache-", buffering=0)  # noqa: SIM115
        self._files.append(file)
        file.truncate(nbytes)
        shape, dtype = layout
        return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r", shape=nbytes))


def _close(files: Sequence[IO[bytes]]) -> None:
    for file in files:
        file.close()
