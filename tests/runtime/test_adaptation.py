import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image
from support import learned, same_arrays

from edge_adapt import Runtime, evaluation
from edge_adapt.adaptation.learner import Learner
from edge_adapt.adaptation.memory import Memory
from edge_adapt.adaptation.statistics import SiteStatistics
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.datasets import read_dataset
from edge_adapt.synthetic import blobs


@pytest.fixture(scope="module")
def clean(digits):
    return evaluation.shuffled(read_dataset(digits / "lab"))


def ordered(samples):
    return sorted(samples, key=lambda sample: sample.label)


def skewed(samples):
    common = [sample for sample in samples if sample.label == "three"] * 6
    return evaluation.shuffled(common + samples[:90])


def bursts(samples):
    return [sample for sample in samples[:900] for _ in range(4)]


@pytest.mark.parametrize("arrange", [list, ordered, skewed, bursts])
@pytest.mark.parametrize("images", ["site", "clean"])
def test_no_kind_of_stream_is_harmed(bundle, request, images, arrange):
    results = evaluation.evaluate(bundle, arrange(request.getfixturevalue(images)), engine="onnx")
    for measure in ("accuracy", "mean_per_class"):
        assert results["adapted"][measure] >= results["frozen"][measure] - 0.005


def test_reliable_frames_are_wrong_less_than_half_as_often(bundle, site, frames):
    with Runtime(bundle) as runtime:
        marks = np.array([(a.reliable, a.label != s.label) for a, s in zip(runtime.stream(frames), site, strict=True)])
    assert marks[:, 0].mean() > 0.3
    assert marks[marks[:, 0], 1].mean() < marks[:, 1].mean() / 2


def test_lost_signal_is_answered_and_flagged_but_not_learned_from(bundle, frames):
    blue = np.zeros_like(frames[0]) + np.uint8([0, 0, 255])
    with Runtime(bundle) as runtime:
        list(runtime.stream(frames[:128]))
        before = learned(runtime)
        answers = list(runtime.stream([frames[127]] * 64 + [blue * 0] * 64 + [blue] * 64))
        after = learned(runtime)
    assert [answer.flags for answer in answers] == [["frozen"]] * 64 + [["blank"]] * 128
    assert not any(answer.reliable for answer in answers)
    assert same_arrays(
        *({k: v for k, v in state.items() if k not in ("frames", "checksum")} for state in (before, after))
    )


def test_frames_of_no_known_class_are_flagged_and_not_remembered(bundle, clean):
    stream = [image for pair in zip(blobs(24, 32), [s.path for s in clean[:32]], strict=True) for image in pair]
    with Runtime(bundle) as runtime:
        answers = list(runtime.stream(stream))
        remembered = set(learned(runtime)["memory/frame"] - 1)
    flagged = {number for number, answer in enumerate(answers) if "unknown" in answer.flags}
    assert len(flagged & set(range(0, 64, 2))) > 4 * len(flagged & set(range(1, 64, 2)))
    assert remembered
    assert not remembered & flagged


def test_a_new_scene_is_noticed_and_the_old_one_forgotten(bundle, clean, frames):
    reports = []
    with Runtime(bundle, on_batch=reports.append) as runtime:
        list(runtime.stream([*frames[:256], *(np.asarray(Image.open(s.path)) for s in clean[:128])]))
        assert learned(runtime)["memory/frame"].min() > 256
    assert ["drift" in report.events for report in reports] == [False] * 4 + [True, False]


def test_the_guard_rolls_back_a_ruinous_step(bundle, frames):
    reports, ruinous = [], Tuning(step_size=1e4, step_limit=1e3)
    with Runtime(bundle, tuning=ruinous, on_batch=reports.append) as runtime:
        list(runtime.stream(frames[:256]))
        assert not learned(runtime)["head/weight.output"].any()
        assert runtime.status()["default"].rollbacks == sum("rollback" in report.events for report in reports) > 0


def test_a_rollback_also_drops_the_steps_that_led_to_it(bundle, frames, tmp_path):
    with Runtime(bundle, state=tmp_path) as runtime:
        list(runtime.stream(frames[:192]))
        assert learned(runtime)["head/weight.output"].any()
    with Runtime(bundle, state=tmp_path, tuning=Tuning(step_size=1e4, step_limit=1e3)) as runtime:
        list(runtime.stream(frames[192:256]))
        assert not learned(runtime)["head/weight.output"].any()


def remember(memory, labels, first):
    frame = np.arange(first, first + len(labels))
    memory.add({"posteriors": np.eye(3)[labels], "frame": frame, "x": frame[:, None]})


def test_a_rare_class_outlasts_any_amount_of_a_common_one():
    memory = Memory(10, (1,), 1, 1, 3)
    remember(memory, [1, 2], 0)
    for first in range(2, 200, 6):
        remember(memory, [0] * 6, first)
    assert sorted(memory.state()["frame"]) == [0, 1, *range(192, 200)]


@given(strategies.lists(strategies.lists(strategies.integers(0, 2), min_size=1, max_size=20), max_size=8))
def test_the_memory_stays_bounded_and_its_rows_stay_whole(batches):
    memory, seen = Memory(12, (1,), 1, 1, 3), []
    for labels in batches:
        remember(memory, labels, len(seen))
        seen += labels
    state = memory.state()
    assert len(set(state["frame"])) == memory.count == min(12, len(seen))
    assert state["x"][:, 0].tolist() == state["frame"].tolist()
    assert state["posteriors"].argmax(1).tolist() == [seen[frame] for frame in state["frame"]]


def test_only_a_class_with_more_than_is_usual_among_those_present_is_crowded():
    even, swollen = Memory(300, (1,), 1, 1, 3), Memory(300, (1,), 1, 1, 3)
    assert not even.crowding().any()
    remember(even, [0, 1] * 100, 0)
    remember(swollen, [0] * 200 + [1] * 50 + [2] * 50, 0)
    usual = 300 * (2 / 3) ** (2 / 3) * (1 / 6) ** (1 / 3)
    assert even.crowding() == pytest.approx([-np.log(0.8), -np.log(0.8), 0], rel=1e-4)
    assert swollen.crowding() == pytest.approx([np.log(205 / (usual + 5) / 0.8), 0, 0], rel=1e-4)


def test_a_crowded_class_is_held_back_only_once_the_camera_has_moved_on(bundle, clean):
    threes, ones = ([sample.path for sample in clean if sample.label == name][:64] for name in ("three", "one"))
    with Runtime(bundle, tuning=Tuning(follow_drift=False)) as runtime:
        handicaps = []
        for run in (threes, ones * 3):
            list(runtime.stream(run))
            handicaps.append(runtime._sources["default"].adapter.learner.tensors["handicap"])
    assert not handicaps[0].any()
    assert np.flatnonzero(handicaps[1]).tolist() == [runtime.labels.index("three")]


@pytest.mark.parametrize(("share", "spared"), [(0.3, False), (0.7, True)])
def test_a_swelling_class_is_spared_only_on_the_classifiers_own_evidence(bundle, clean, monkeypatch, share, spared):
    answer, threes = Learner.answer, round(128 * share)
    paths = [s.path for s in clean if s.label == "three"][:threes] + [s.path for s in clean if s.label != "three"]
    with Runtime(bundle, tuning=Tuning(crowding_weight=0, audit=False)) as runtime:
        three = runtime.labels.index("three")
        all_threes = np.eye(10, dtype=np.float32)[[three] * 8]
        monkeypatch.setattr(Learner, "answer", lambda self, x: answer(self, x) | {"posteriors": all_threes[: len(x)]})
        list(runtime.stream(evaluation.shuffled(paths[:128])))
        learner = runtime._sources["default"].adapter.learner
    learner.memory.columns["posteriors"][:] = all_threes[0]
    assert (learner._handicap(1)[three] == 0) == spared


def site_after(moments, classes, **more):
    """Two channels of mean 0 and variance 1 overall. Class 0 has mean 0.5 in the second."""
    reference = {
        "moments": np.float32([[0, 0], [1, 1]]),
        "class_codes": np.float32([[1], [-1]]),
        "class_basis": np.float32([[[0, 0.5], [0, 0]]]),
        "first_channels": np.float32(1),
    }
    statistics = SiteStatistics(reference | more, Tuning())
    for _ in range(96):
        statistics.add(np.float32(moments), np.array(classes))
    return statistics.site()


def test_statistics_move_part_of_the_way_to_the_source():
    scale, shift = site_after([[0, 2], [1, 8]], [0.5, 0.5])[:, 1]
    blend = 0.4 * 96 / 100
    assert scale == pytest.approx((1 + 0.9 * blend * (4 + (1 - blend) * 2**2 - 1)) ** -0.5, rel=1e-4)
    assert scale * 2 + shift == pytest.approx(scale * 2 * (1 - blend), rel=1e-4)


def test_a_channel_that_a_fault_has_silenced_is_barely_amplified():
    assert site_after([[0, 0], [1, 0]], [0.5, 0.5])[0, 1] == pytest.approx(1.24, abs=0.01)


def test_a_camera_that_sees_one_class_has_nothing_normalised_away():
    np.testing.assert_allclose(site_after([[0, 0.5], [1, 1]], [1, 0]), [[1, 1], [0, 0]], atol=1e-5)


@pytest.mark.parametrize("moments", [[[1, 2], [2, 8]], [[0, 0], [1, 1]]], ids=["that site", "the source"])
def test_a_model_trained_for_a_site_is_corrected_neither_there_nor_at_the_source(moments):
    site = site_after(moments, [0.5, 0.5], trained_shift=np.float32([[1, 2], [1, 7]]))
    np.testing.assert_allclose(site, [[1, 1], [0, 0]], atol=1e-4)


def test_a_bundle_knows_the_site_that_it_was_trained_for(bundle, digits):
    installed = [sample.path for sample in evaluation.shuffled(read_dataset(digits / "installed"))]
    with Runtime(bundle) as runtime:
        list(runtime.stream(installed))
        assert abs(np.median(np.log(learned(runtime)["site"][0, :16]))) < 0.01


def test_a_swelling_class_is_one_that_outgrows_the_classifiers_own_count():
    memory = Memory(100, (1,), 1, 1, 3)
    first, now = np.repeat([0, 1, 2], [60, 35, 5]), np.repeat([0, 1, 2], [35, 36, 29])
    memory.add({"posteriors": np.eye(3)[now], "classifier_label": first, "frame": np.arange(100)})
    assert memory.swelling() == pytest.approx([0, 0, np.log(34 / 10 / 1.1)])
