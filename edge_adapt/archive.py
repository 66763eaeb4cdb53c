"""The container of bundles and saved state: an uncompressed ZIP whose manifest lists checksums.

Nothing is ever extracted to disk, and compressed members are refused, so reading one takes no more
memory than the file's size.
"""

import contextlib
import hashlib
import json
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from edge_adapt.errors import DamagedFileError, EdgeAdaptError

MANIFEST = "manifest.json"
Arrays = dict[str, np.ndarray]

_FAULTS = (
    *(zipfile.BadZipFile, safetensors.SafetensorError, struct.error),
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, OSError, RuntimeError, OverflowError),
)


def pack(arrays: Mapping[str, Any]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(value, order="C") for name, value in arrays.items()})


@contextlib.contextmanager
def replacing(path: Path, previous: Path | None = None) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all, even across a power cut.

    The file that it replaces is moved to `previous`, if that is given.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if previous and path.exists():
            path.replace(previous)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(file: IO[bytes], kind: str, version: int, meta: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    manifest = {"kind": f"edge-adapt {kind}", "format": version, "meta": meta, "sha256": checksums}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {MANIFEST: json.dumps(manifest, indent=1).encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), data)


class Archive:
    """An open container whose every member matched its checksum."""

    def __init__(self, path: Path, kind: str, newest: int) -> None:
        self.path, self._kind = path, kind
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise EdgeAdaptError(f"cannot open the {kind} {path}: {error.strerror}") from error
        try:
            with self.checked():
                self._open(newest)
        except BaseException:
            self.close()
            raise

    def _open(self, newest: int) -> None:
        self._zip = zipfile.ZipFile(self._file)
        members = self._zip.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it has compressed members")
        if sum(member.file_size for member in members) > os.fstat(self._file.fileno()).st_size:
            raise ValueError("its members are larger than the file")
        text = self._zip.read(MANIFEST)
        manifest = json.loads(text)
        if manifest["kind"] != f"edge-adapt {self._kind}":
            raise ValueError(f"it says it is {manifest['kind']!r}")
        self.version: int = manifest["format"]
        if self.version > newest:
            raise EdgeAdaptError(
                f"{self.path} has {self._kind} format {self.version}, and this release reads up to {newest}:"
                " upgrade edge-adapt"
            )
        self.meta: dict[str, Any] = manifest["meta"]
        self.id = hashlib.sha256(text).hexdigest()[:16]
        self.sizes = {name: self._zip.getinfo(name).file_size for name in manifest["sha256"]}
        for name, expected in manifest["sha256"].items():
            digest = hashlib.sha256()
            with self._zip.open(name) as member:
                while block := member.read(2**18):
                    digest.update(block)
            if digest.hexdigest() != expected:
                raise ValueError(f"{name} does not match its checksum")

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Report any failure to make sense of the contents as damage to this file."""
        try:
            yield
        except _FAULTS as error:
            raise DamagedFileError(f"{self.path} is damaged or is not an edge-adapt {self._kind}: {error}") from error

    def read(self, name: str) -> bytes:
        try:
            return self._zip.read(name)
        except _FAULTS as error:
            raise DamagedFileError(f"{self.path} lacks {name} or was overwritten while in use") from error

    def arrays(self, name: str) -> Arrays:
        with self.checked():
            return safetensors.numpy.load(self.read(name))

    def close(self) -> None:
        self._file.close()
