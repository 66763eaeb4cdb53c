"""State as named arrays."""

from typing import ClassVar

import numpy as np

from edge_adapt.archive import Arrays


class Saved:
    """A part whose state is the arrays and numbers that `SAVED` names."""

    SAVED: ClassVar[tuple[str, ...]]

    def state(self) -> Arrays:
        return {name: np.array(getattr(self, name)) for name in self.SAVED}

    def restore(self, state: Arrays) -> None:
        for name in self.SAVED:
            current = getattr(self, name)
            value = like(np.asarray(current), state[name], name)
            setattr(self, name, value if isinstance(current, np.ndarray) else type(current)(value))


def like(template: np.ndarray, value: np.ndarray, name: str) -> np.ndarray:
    """Return `value` if it could stand in for `template`."""
    if value.shape != template.shape or not np.isfinite(value).all():
        raise ValueError(f"{name} has the wrong shape or is not finite")
    return value.astype(template.dtype)


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": value for name, value in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(f"{prefix}/"): value for name, value in arrays.items() if name.startswith(f"{prefix}/")}
