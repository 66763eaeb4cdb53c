"""The settings of `run` and `serve`, from flags or from one TOML file with the same names."""

import dataclasses
import difflib
import sys
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edge_adapt import files, urls
from edge_adapt.errors import EdgeAdaptError, require
from edge_adapt.sources import SourceSpec


@dataclass(frozen=True)
class Config:
    sources: list[SourceSpec] = field(default_factory=list)

    method: str = "adapac"
    engine: str = "auto"
    provider: str = "auto"
    head_device: str = "cpu"
    threads: int | None = None
    max_memory: str | None = None
    state: str | None = None
    save_every: float | None = None

    out: str | None = None
    metrics: str | None = None
    mqtt: str | None = None
    log_size: str | None = None
    confirm: int | None = None
    thresholds: dict[str, float] = field(default_factory=dict)

    host: str = "127.0.0.1"
    port: int = 8080
    token: str | None = None

    def __post_init__(self) -> None:
        for name in ("threads", "save_every", "confirm"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise EdgeAdaptError(f"{name} must be above 0, not {value}")
        if not 0 <= self.port <= 65535:
            raise EdgeAdaptError(f"port must be 0 to 65535, not {self.port}")
        if self.metrics and (self.metrics.lower().endswith(".csv") or self.metrics == self.out != "-"):
            raise EdgeAdaptError("metrics are JSON Lines: give them a .jsonl file of their own")


_KINDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false", dict: "a table"}


def read_config(path: Path) -> Config:
    """Read a TOML file. Relative paths in it start from its folder."""
    toml = require("tomllib" if sys.version_info >= (3, 11) else "tomli", "serve")
    try:
        table = toml.loads(files.read_text(path))
        entries = table.pop("sources", [])
        if not isinstance(entries, list):
            raise EdgeAdaptError("sources must be written [[sources]], once for each")
        sources = [_source(entry, f"sources[{number}].", path.parent) for number, entry in enumerate(entries, 1)]
        _check(table, Config, "")
        paths = {name: _located(table[name], path.parent) for name in ("state", "out", "metrics") if name in table}
        return Config(sources, **table | paths)
    except (toml.TOMLDecodeError, EdgeAdaptError) as error:
        raise EdgeAdaptError(f"{path}: {error}") from error


def _source(entry: object, where: str, folder: Path) -> SourceSpec:
    table: dict[str, Any] = entry if isinstance(entry, dict) else {"location": entry}
    _check(table, SourceSpec, where)
    if "location" not in table:
        raise EdgeAdaptError(f"{where}location is missing")
    try:
        return SourceSpec(_located(table.pop("location"), folder), **table)
    except EdgeAdaptError as error:
        raise EdgeAdaptError(f"{where}{error}") from error


def _located(text: str, folder: Path) -> str:
    return text if text == "-" or urls.is_url(text) else str(folder / Path(text).expanduser())


def _check(table: dict[str, Any], shape: Any, where: str) -> None:
    """Name the first key that `shape` lacks or whose value is of the wrong kind. Values may be secret."""
    hints = typing.get_type_hints(shape)
    for key, value in table.items():
        if key not in hints:
            above = [name.name for name in dataclasses.fields(Config)]
            if where and key in above:
                raise EdgeAdaptError(f"{where}{key} is not a source's setting: move it above the first [[sources]]")
            close = difflib.get_close_matches(key.lower(), hints, 1)
            raise EdgeAdaptError(f"{where}{key} is not a setting" + "".join(f"; did you mean {c}?" for c in close))
        hint = hints[key]
        hint = typing.get_args(hint)[0] if typing.get_origin(hint) in (types.UnionType, typing.Union) else hint
        kind = typing.get_origin(hint) or hint
        if type(value) not in {float: (int, float), tuple: (list,)}.get(kind, (kind,)):
            raise EdgeAdaptError(f"{where}{key} must be {_KINDS.get(kind, 'a list')}")
