"""Sources of frames, chosen by what a location is."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from edge_adapt import files, urls
from edge_adapt.errors import EdgeAdaptError, require
from edge_adapt.sources.base import Source, SourceSpec
from edge_adapt.sources.image_files import ImageFiles

__all__ = ["Source", "SourceSpec", "open_sources"]


def open_sources(specs: Sequence[SourceSpec], state: Path | None = None) -> list[Source]:
    """Open each location. Single images with the same settings, as a shell's wildcard gives, make one source."""
    sources: list[Source] = []
    for spec in specs:
        last = sources[-1] if sources else None
        source = _open(spec, state)
        alike = last and dataclasses.replace(last.spec, location=spec.location) == spec
        if alike and isinstance(last, ImageFiles) and isinstance(source, ImageFiles) and last.loose and source.loose:
            last.paths += source.paths
            last.name, last.total = spec.name or "images", len(last.paths)
        else:
            sources.append(source)
    seen: dict[str, int] = {}
    for source in sources:
        seen[source.name] = count = seen.get(source.name, 0) + 1
        source.name += f" ({count})" * (count > 1)
    return sources


def _open(spec: SourceSpec, state: Path | None) -> Source:
    path = Path(spec.location)
    if spec.location != "-" and not urls.is_url(spec.location):
        if not spec.location or not path.exists():
            raise EdgeAdaptError(f"the source {spec.location} does not exist")
        if path.is_dir() and spec.watch:
            from edge_adapt.sources.watched import WatchedFolder

            return WatchedFolder(spec, state)
        if path.is_dir() or path.suffix.lower() == ".txt":
            paths = files.images_in(path) if path.is_dir() else files.read_list(path)
            if not paths:
                raise EdgeAdaptError(f"the source {path} holds no images")
            return ImageFiles(spec, paths)
        if files.is_image(path):
            return ImageFiles(spec, [path], loose=True)
    require("av", "video")
    from edge_adapt.sources.video import Video

    return Video(spec)
