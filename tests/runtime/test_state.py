import itertools
import resource
import shutil

import pytest
from hypothesis import given, strategies
from support import ROOT, command, essence, learned, records, same_arrays

from edge_adapt import EdgeAdaptError, Runtime, archive, state


def feed(bundle, folder, frames, engine="onnx", **options):
    with Runtime(bundle, state=folder, engine=engine, **options) as runtime:
        return list(runtime.stream(frames)), learned(runtime)


def test_a_camera_trap_that_wakes_for_three_frames_answers_like_an_unbroken_run(bundle, frames, tmp_path):
    unbroken, expected = feed(bundle, None, frames[:330])
    answers = []
    for start, end in itertools.pairwise([*range(0, 138, 3), 256, 330]):
        new, found = feed(bundle, tmp_path, frames[start:end])
        answers += new
    assert essence(answers) == essence(unbroken)
    assert same_arrays(found, expected)


def test_either_engine_opens_the_others_state(bundle, frames, tmp_path):
    unbroken, _ = feed(bundle, None, frames[:300])
    parts = [
        feed(bundle, tmp_path, frames[i : i + 100], e)[0] for i, e in ((0, "torch"), (100, "onnx"), (200, "torch"))
    ]
    assert [answer.label for part in parts for answer in part] == [answer.label for answer in unbroken]


def test_a_run_over_other_files_carries_on(bundle, site, listing, tmp_path, main):
    for name, part in (("first", site[:70]), ("second", site[70:150])):
        (tmp_path / f"{name}.txt").write_text("\n".join(str(sample.path) for sample in part))
        main("run", bundle, tmp_path / f"{name}.txt", "--state", tmp_path / "state", "--out", tmp_path / "parts.jsonl")
    main("run", bundle, listing, "--out", tmp_path / "whole.jsonl")
    parts, whole = ([(r["id"], r["top"]) for r in records(tmp_path / f"{name}.jsonl")] for name in ("parts", "whole"))
    assert len(parts) == 150
    assert parts == whole


@pytest.fixture(scope="module")
def twice_saved(bundle, frames, tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    return folder, feed(bundle, folder, frames[:70])[1], feed(bundle, folder, frames[70:80])[1]


@given(place=strategies.floats(0, 1, exclude_max=True), flip=strategies.integers(0, 3))
def test_damaged_state_falls_back_and_is_kept_aside(bundle, twice_saved, tmp_path_factory, place, flip):
    original, older, newer = twice_saved
    folder = shutil.copytree(original, tmp_path_factory.mktemp("copy") / "state")
    [file] = folder.glob("*.state")
    data = bytearray(file.read_bytes())
    data[int(place * len(data))] ^= flip
    damaged = data if flip else data[: int(place * len(data))]
    file.write_bytes(damaged)
    _, found = feed(bundle, folder, [])
    aside = [path.read_bytes() for path in folder.glob("*.damaged-*")]
    assert same_arrays(found, older if aside else newer)
    assert aside in ([], [damaged])


def test_foreign_and_newer_state_is_refused_and_left_alone(bundle, frames, tmp_path):
    feed(bundle, tmp_path, frames[:3])
    [file] = tmp_path.glob("*.state")
    before = file.read_bytes()
    with pytest.raises(EdgeAdaptError, match=f"{file.name} was learned with bundle"):
        Runtime(ROOT / "tests/samples/format-1.eab", state=tmp_path)
    assert file.read_bytes() == before
    with file.open("wb") as out:
        archive.write(out, "state", state.FORMAT + 1, {}, {})
    with pytest.raises(EdgeAdaptError, match=f"{file.name} has state format 2"):
        Runtime(bundle, state=tmp_path)
    assert file.exists()


def test_two_processes_cannot_share_a_folder(bundle, listing, tmp_path):
    with Runtime(bundle, state=tmp_path / "state"):
        second = command("run", bundle, listing, "--state", tmp_path / "state")
    assert second.returncode == 1
    assert "in use by another process" in second.stderr


def test_a_full_disk_stops_the_saving_and_not_the_answers(bundle, frames, listing, tmp_path):
    _, before = feed(bundle, tmp_path / "state", frames[:70])
    words = ("run", bundle, listing, "--state", tmp_path / "state", "--engine", "onnx", "--save-every", "0.001")
    done = command(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    assert (done.returncode, done.stdout.count("\n")) == (0, 150)
    assert "could not save the state" in done.stderr
    assert same_arrays(feed(bundle, tmp_path / "state", [])[1], before)


def test_state_is_saved_only_at_its_interval(bundle, frames, tmp_path):
    for interval, saved in ((None, False), (1e-9, True)):
        with Runtime(bundle, state=tmp_path / str(interval), save_every=interval) as runtime:
            list(runtime.stream(frames[:130]))
            assert any((tmp_path / str(interval)).glob("*.state")) == saved


@given(strategies.text(), strategies.text())
def test_source_names_make_distinct_plain_file_names(first, second):
    assert state.file_stem(first).replace("-", "").isalnum()
    assert (state.file_stem(first) == state.file_stem(second)) == (first == second)
