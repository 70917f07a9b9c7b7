"""`DeviceArray`: a result that has stayed where it was computed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rabbet_runtime import dlpack
from rabbet_runtime.memory import Array, address_of


class DeviceArray:
    """An output of `Model.run_on_device`: dense, row-major, and the caller's own.

    Give it to a model as an input, or to any library's `from_dlpack`. Neither makes a copy.
    """

    def __init__(
        self,
        view: dlpack.View,
        download: Callable[[], Array],
        on_lend: Callable[[], None] = lambda: None,
    ) -> None:
        self._view = view
        self._download = download
        self._on_lend = on_lend

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._view.dtype

    def numpy(self) -> Array:
        """A copy on the host."""
        return self._download()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._view.place == dlpack.HOST:
            return np.array(dlpack.as_array(self._view), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"{self!r} cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._view.place

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # A call returns only when its results are complete, so no `stream` has anything to await.
        view = self._view
        target = view.place if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if stream is not None and target == dlpack.HOST:
            raise BufferError(f"the CPU has no streams, given stream={stream!r}")
        if copy or target != view.place:
            if copy is False or target != dlpack.HOST:
                places = f"from {dlpack.describe(view.place)} to {dlpack.describe(target)}"
                raise BufferError(f"cannot export {places} with copy={copy}")
            view = on_host(self.numpy())._view
        if view.place[0] == dlpack.EXTENSION:
            raise BufferError("other libraries cannot read the simulator's memory; call numpy()")
        if view is self._view:
            self._on_lend()
        return dlpack.lend(view, max_version)

    def __repr__(self) -> str:
        return (
            f"<DeviceArray {self.dtype}{list(self.shape)} on {dlpack.describe(self._view.place)}>"
        )


def on_host(array: Array) -> DeviceArray:
    """A row-major array as a `DeviceArray`, with no copy."""
    view = dlpack.View(dlpack.HOST, address_of(array), array.shape, array.dtype, array)
    return DeviceArray(view, array.copy)
