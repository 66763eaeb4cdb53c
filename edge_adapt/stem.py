"""The frozen stem in ONNX Runtime, and the float probe that measures its activations.

`site` is a (2, channels) tensor: a scale and a shift for each output channel of the early
convolutions. As a graph input it lets one session serve every source. As a constant it lets ONNX
Runtime use its faster kernels, so a lone source has its values pinned into the session.
"""

from collections.abc import Sequence

import numpy as np

from edge_adapt import bundle as members
from edge_adapt import sessions
from edge_adapt.bundle import Bundle
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import Pixels

CHECK_TOLERANCE = 0.05
"""The largest relative error from the workstation's outputs that rounding can explain."""


class Stem:
    def __init__(
        self, bundle: Bundle, provider: str = "auto", threads: int = 1, batch: int = 1, probe_threads: int = 1
    ) -> None:
        manifest = bundle.manifest
        self.provider = sessions.choose_provider(provider, manifest.precision)
        self._providers = sessions.provider_list(self.provider, bundle.id, manifest.preprocessing.size, batch, threads)
        self._bundle, self._threads, self._batch = bundle, threads, batch
        self._probe_threads = probe_threads
        self._offset = manifest.site_offset
        self._session: sessions.Session | None = None
        self._probe: sessions.Session | None = None
        self._takes_site = False
        self._pinned: np.ndarray | None = None

    def run(self, frames: Sequence[Pixels], site: np.ndarray | None = None, pin: bool = True) -> np.ndarray:
        """Return each frame's features under `site`, or under the source's statistics if that is None.

        `pin` says that `site` will stay in use long enough to repay a new session.
        """
        # Building a session for an accelerator can take minutes, so there it is never rebuilt.
        takes_site = self._offset is not None and not (pin and self.provider == "cpu")
        if self._session is None or takes_site != self._takes_site or not (takes_site or site is self._pinned):
            self._session = None  # Free the old one first.
            self._session = sessions.open_session(
                self._graph(takes_site, site), self._threads, self._providers, arena=True
            )
            self._takes_site, self._pinned = takes_site, site
        inputs = {"site": site} if takes_site and site is not None else {}
        parts = [
            self._session.run(None, {"pixels": np.stack(frames[start : start + self._batch]), **inputs})[0]
            for start in range(0, len(frames), self._batch)
        ]
        return np.concatenate(parts)

    def _graph(self, takes_site: bool, site: np.ndarray | None) -> bytes:
        graph = self._bundle.read(members.STEM)
        if takes_site:  # Joined protobuf messages merge: this adds the input's declaration.
            return graph + self._bundle.read(members.STEM_INPUT)
        if site is None or self._offset is None:
            return graph
        view = memoryview(graph)
        return b"".join([view[: self._offset], site.astype("<f4").tobytes(), view[self._offset + site.nbytes :]])

    def load_probe(self) -> sessions.Session:
        self._probe = self._probe or sessions.open_session(self._bundle.read(members.PROBE), self._probe_threads)
        return self._probe

    def probe(self, pixels: Pixels, site: np.ndarray) -> np.ndarray:
        """Return the mean and mean square of each adapted channel before its own correction: (2, channels)."""
        return self.load_probe().run(None, {"pixels": pixels[None], "site": site})[0][:, 0]

    def check(self, frames: int | None = None, pin: bool = True) -> float:
        """Replay the bundle's stored inputs. Return the worst relative error, or refuse if it is too large."""
        stored = self._bundle.arrays(members.CHECK)
        expected = stored["features"][:frames].reshape(-1, stored["features"][0].size)
        found = self.run(list(stored["pixels"][:frames]), pin=pin).reshape(expected.shape)
        scale = np.maximum(np.linalg.norm(expected, axis=1), 1e-12)
        error = float((np.linalg.norm(found - expected, axis=1) / scale).max())
        if not error <= CHECK_TOLERANCE:
            raise EdgeAdaptError(
                f"the {self._bundle.manifest.precision} stem gives wrong results on this device's {self.provider}"
                f" provider ({error:.0%} off the workstation's): export it again with --precision fp32"
            )
        return error
