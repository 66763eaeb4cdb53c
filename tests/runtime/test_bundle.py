import json
import shutil
import zipfile

import pytest
from hypothesis import given, strategies
from support import ROOT, learned

from edge_adapt import EdgeAdaptError, Runtime, archive
from edge_adapt.bundle import CHECK, Bundle, write_bundle
from edge_adapt.synthetic import blobs

SAMPLES = ROOT / "tests/samples"
SAMPLE = (SAMPLES / "format-1.eab").read_bytes()


def contents(path):
    bundle = Bundle(path)
    try:
        return bundle.manifest, {name: bundle.read(name) for name in bundle.sizes}
    finally:
        bundle.close()


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_format_1_opens_whole_and_goes_on_learning(tmp_path, engine):
    shutil.copytree(SAMPLES / "format-1-state", tmp_path / "state")
    expected = json.loads((SAMPLES / "format-1.json").read_text())
    reports = []
    with Runtime(SAMPLES / "format-1.eab", engine=engine, state=tmp_path / "state", on_batch=reports.append) as runtime:
        runtime.add_source("default")
        assert {name: len(learned(runtime)[name]) for name in expected["rows"]} == expected["rows"]
        answers = [runtime.predict(frame) for frame in blobs(8, 128)[70:]]
    assert answers[0].id == 70
    assert [answer.confidence for answer in answers[:5]] == pytest.approx(expected["confidence"], abs=0.01)
    assert reports[0].prototype_loss is not None


@given(place=strategies.integers(0, len(SAMPLE) - 1), flip=strategies.integers(0, 255), from_end=strategies.booleans())
def test_a_damaged_bundle_is_refused_or_reads_the_same(tmp_path, place, flip, from_end):
    data = bytearray(SAMPLE if flip else SAMPLE[:place])
    if flip:
        data[-1 - place % 600 if from_end else place] ^= flip
    (tmp_path / "a.eab").write_bytes(data)
    try:
        found = contents(tmp_path / "a.eab")
    except EdgeAdaptError as error:
        assert "damaged" in str(error)
    else:
        assert found == contents(SAMPLES / "format-1.eab")


@pytest.mark.parametrize(
    ("compression", "change", "message"),
    [
        (zipfile.ZIP_DEFLATED, (b"", b""), "compressed members"),
        (zipfile.ZIP_STORED, (b'"format": 1', b'"format": 2'), "format 2.*upgrade"),
        (zipfile.ZIP_STORED, (b"pixels", b"voxels"), "does not match its checksum"),
    ],
)
def test_a_repacked_bundle_is_refused(tmp_path, compression, change, message):
    with zipfile.ZipFile(SAMPLES / "format-1.eab") as old, zipfile.ZipFile(tmp_path / "a.eab", "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(*change))
    with pytest.raises(EdgeAdaptError, match=message):
        Runtime(tmp_path / "a.eab")


def test_a_stem_that_computes_wrongly_here_is_never_used(tmp_path, refused):
    manifest, members = contents(SAMPLES / "format-1.eab")
    stored = Bundle(SAMPLES / "format-1.eab").arrays(CHECK)
    write_bundle(
        tmp_path / "a.eab", manifest, members | {CHECK: archive.pack(stored | {"features": stored["features"] * 1.2})}
    )
    with pytest.raises(EdgeAdaptError, match="wrong results on this device"):
        Runtime(tmp_path / "a.eab")
    assert "--precision fp32" in refused("doctor", tmp_path / "a.eab")
