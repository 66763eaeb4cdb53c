"""The streams of the accuracy benchmark: what a camera really sees, built from labelled images."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_adapt.images import Pixels
from edge_adapt_export import faults

LENGTH = 1200
SKEWED_LENGTH = 1000
MOST_DOMINANT_CLASSES = 7
UNSCORED = -1
SENSOR_FAULTS = {"noise": faults.noise, "blur": faults.blur, "haze": faults.haze, "dark": faults.dark}


class Shot(NamedTuple):
    image: int
    label: int
    fault: faults.Fault | None = None
    strength: float = 1.0


@dataclass(frozen=True)
class Pools:
    """The images that streams draw on. `source` is the model's validation images, a list for each domain."""

    site: list[Shot]
    source: list[list[Shot]]
    unknown: list[Shot]

    @property
    def home(self) -> list[Shot]:
        return [shot for domain in self.source for shot in domain]


Stream = list[Shot]
Builder = Callable[[Pools, np.random.Generator], list[Stream]]


def frames(stream: Stream, images: np.ndarray, seed: int) -> Iterator[Pixels]:
    rng = np.random.default_rng(seed)
    for shot in stream:
        yield shot.fault(images[shot.image], shot.strength, rng) if shot.fault else images[shot.image]


def draw(shots: list[Shot], rng: np.random.Generator, count: int | None = None) -> Stream:
    """`count` shots in random order, using each once before any is used again."""
    count = len(shots) if count is None else count
    rounds = [rng.permutation(len(shots)) for _ in range(count // len(shots) + 1)]
    return [shots[index] for index in np.concatenate(rounds)[:count]]


def _classes(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    shots = draw(pools.site, rng)
    return [
        [shot for shot in shots if shot.label == label] for label in rng.permutation(sorted({s.label for s in shots}))
    ]


def runs(pools: Pools, rng: np.random.Generator, length: int) -> list[Stream]:
    pieces = [group[start : start + length] for group in _classes(pools, rng) for start in range(0, len(group), length)]
    order = rng.permutation(len(pieces))
    return [[shot for index in order for shot in pieces[index]]]


def skewed(pools: Pools, rng: np.random.Generator, share: float) -> list[Stream]:
    """One stream for each dominant class. The other classes share the rest evenly."""
    groups, streams = _classes(pools, rng), []
    rare = round(SKEWED_LENGTH * (1 - share))
    for dominant in sorted(groups, key=lambda group: group[0].label)[:MOST_DOMINANT_CLASSES]:
        others = [draw(group, rng, rare // (len(groups) - 1) + 1) for group in groups if group is not dominant]
        few = [shot for turn in zip(*others, strict=True) for shot in turn][:rare]
        streams.append(draw(draw(dominant, rng, SKEWED_LENGTH - rare) + few, rng))
    return streams


def one_rare(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    """Every class is common but one, which is 1% of the frames."""
    rare, *common = _classes(pools, rng)
    return [draw(draw([shot for group in common for shot in group], rng, LENGTH - 12) + draw(rare, rng, 12), rng)]


def long_tail(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    """A third of the classes never appear. Of the rest, the nth has 1/n of the commonest's frames."""
    groups = _classes(pools, rng)
    groups = groups[: len(groups) - len(groups) // 3]
    shares = 1 / np.arange(1, len(groups) + 1)
    counts = np.ceil(LENGTH * shares / shares.sum()).astype(int)
    return [draw([shot for group, count in zip(groups, counts, strict=True) for shot in draw(group, rng, count)], rng)]


def bursts(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    return [[shot._replace(fault=faults.jitter) for shot in draw(pools.site, rng, 150) for _ in range(16)]]


def faulty(pools: Pools, rng: np.random.Generator, fault: faults.Fault, gradual: bool) -> list[Stream]:
    """Source images. The fault strikes after a sixth of them, or grows over the first two thirds."""
    place = np.arange(LENGTH) / LENGTH
    strengths = np.minimum(1.5 * place, 1) if gradual else (place >= 1 / 6) * 1.0
    shots = zip(draw(pools.home, rng, LENGTH), strengths, strict=True)
    return [[shot._replace(fault=fault, strength=float(strength)) if strength else shot for shot, strength in shots]]


def domains_in_turn(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    first = [shot for domain in pools.source for shot in draw(domain, rng, 750 // len(pools.source))]
    return [first + draw(pools.site, rng, 1000) + draw(pools.home, rng, 500)]


def interrupted(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    """After every 300 frames, the signal is lost for 200: black and frozen in turn. Those are not scored."""
    shots, stream = draw(pools.site, rng, 1200), []
    for index, start in enumerate(range(0, len(shots), 300)):
        stream += shots[start : start + 300]
        stream += [Shot(stream[-1].image, UNSCORED, None if index % 2 else lambda pixels, *_: pixels * 0)] * 200
    return [stream]


def days_and_nights(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    shots = enumerate(draw(pools.site, rng, 2000))
    return [[shot._replace(fault=faults.night) if index // 500 % 2 else shot for index, shot in shots]]


def long(pools: Pools, rng: np.random.Generator) -> list[Stream]:
    """100,000 frames. Each is moved a little, and the tenths hold the same images, so they can be compared."""
    tenth = [shot._replace(fault=faults.shake) for shot in draw(pools.site, rng, 10_000)]
    return [[shot for _ in range(10) for shot in draw(tenth, rng)]]


KINDS: dict[str, Builder] = {
    "shuffled": lambda pools, rng: [draw(pools.site, rng)],
    "runs": functools.partial(runs, length=100),
    "sorted": functools.partial(runs, length=10**9),
    "skew-90": functools.partial(skewed, share=0.9),
    "skew-99": functools.partial(skewed, share=0.99),
    "one-rare": one_rare,
    "long-tail": long_tail,
    "bursts": bursts,
    "no-shift": lambda pools, rng: [draw(pools.home, rng)],
    **{
        f"{name}-{onset}": functools.partial(faulty, fault=fault, gradual=onset == "gradual")
        for name, fault in SENSOR_FAULTS.items()
        for onset in ("sudden", "gradual")
    },
    "in-turn": domains_in_turn,
    "mixed": lambda pools, rng: [draw(draw(pools.site, rng, LENGTH // 2) + draw(pools.home, rng, LENGTH // 2), rng)],
    "unknown": lambda pools, rng: [draw(draw(pools.site, rng, 1200) + draw(pools.unknown, rng, 300), rng)],
    "signal-loss": interrupted,
    "day-night": days_and_nights,
    "long": long,
}
NEED_SOURCE = ("no-shift", "in-turn", "mixed", *(kind for kind in KINDS if kind.split("-")[0] in SENSOR_FAULTS))
