import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image
from support import essence

from edge_adapt import Runtime, evaluation
from edge_adapt.adaptation.exposure import MOST_GAIN, Exposure
from edge_adapt.adaptation.scene import looks
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.datasets import read_dataset
from edge_adapt_export import faults
from edge_adapt_export.reference import usual_levels

NO_ANCHORS = (255, 0)
ANCHORS = strategies.sampled_from([NO_ANCHORS, (0, 0), (255, 255), (3, 250)])


def ramp(low, high):
    return np.tile(np.linspace(low, high, 56).round().astype(np.uint8)[:, None], (56, 1, 3))


def restored(pixels, anchors=NO_ANCHORS):
    reference = {"flattest": np.float32(200), "levels": np.float32([0, 255]), "anchors": np.float32(anchors)}
    return Exposure(reference).restored(pixels, looks([pixels])[0])


@pytest.mark.parametrize("levels", [(0, 55), (140, 195), (200, 255)], ids=["dark", "hazy", "washed out"])
def test_a_flat_frame_gets_the_sources_levels_back(levels):
    assert np.array_equal(restored(ramp(*levels)), ramp(0, 255))


@pytest.mark.parametrize("levels", [(0, 255), (60, 180), (90, 93), (7, 7)])
def test_a_usual_or_blank_frame_is_left_alone(levels):
    pixels = ramp(*levels)
    assert restored(pixels) is pixels


def test_a_caption_does_not_hide_the_dark():
    pixels = ramp(0, 55)
    pixels[:4, :20] = 255
    assert np.array_equal(restored(pixels)[4:], ramp(0, 255)[4:])


@pytest.mark.parametrize(
    ("anchors", "levels"), [((0, 0), (0, 220)), ((255, 255), (55, 255)), ((55, 220), (55, 220))], ids=str
)
def test_only_an_anchored_end_is_put_back(anchors, levels):
    assert np.abs(restored(ramp(55, 220), anchors).astype(int) - ramp(*levels)).max() <= 1


def test_a_level_is_an_anchor_only_if_nearly_all_images_and_every_class_share_it():
    levels = np.array([[low % 3, 150 + low] for low in range(99)] + [[90, 200]])
    assert usual_levels(levels, np.zeros(100))["anchors"].tolist() == [2, 0]
    assert usual_levels(255 - levels[:, ::-1], np.zeros(100))["anchors"].tolist() == [255, 253]
    assert usual_levels(levels, np.arange(100) == 99)["anchors"].tolist() == list(NO_ANCHORS)


@given(strategies.integers(0, 255), strategies.integers(0, 255), ANCHORS)
def test_a_stretch_keeps_the_order_of_values_and_has_a_bounded_gain(first, second, anchors):
    low, high = sorted((first, second))
    row = restored(ramp(low, high), anchors)[0, :, 0].astype(int)
    assert (np.diff(row) >= 0).all()
    assert high - low <= np.ptp(row) <= MOST_GAIN * (high - low) + 1


def test_a_rare_class_that_is_flat_by_nature_sets_the_limit():
    levels, labels = np.array([[0, 250]] * 199 + [[100, 120]]), np.array([0] * 199 + [1])
    usual = usual_levels(levels, labels)
    assert (usual["flattest"], usual["levels"].tolist()) == (20, [100, 120])
    assert usual_levels(levels, labels * 0)["flattest"] == 250


@pytest.fixture(scope="module")
def night(digits):
    samples = evaluation.shuffled(read_dataset(digits / "lab"))[:64]
    rng = np.random.default_rng(0)
    return [faults.dark(np.asarray(Image.open(s.path)), 1, rng) for s in samples], [s.label for s in samples]


def test_darkness_is_undone_from_its_first_frame(bundle, night):
    def right(**options):
        with Runtime(bundle, **options) as runtime:
            return np.mean(
                [a.label == label for a, label in zip(runtime.stream(night[0][:16]), night[1], strict=False)]
            )

    assert right() > right(tuning=Tuning(exposure=False)) + 0.25


def test_the_frozen_model_is_given_the_frame_as_it_came(bundle, night):
    with Runtime(bundle, method="none") as frozen, Runtime(bundle, method="shadow") as shadow:
        expected, found = ([answer[:2] for answer in essence(r.stream(night[0]))] for r in (frozen, shadow))
    assert found == expected


def test_a_pause_keeps_the_stretch_and_a_reset_then_leaves_the_frozen_model(bundle, night):
    frames, labels = night
    with Runtime(bundle, method="none") as frozen, Runtime(bundle) as runtime:
        expected = [answer.top for answer in frozen.stream(frames)]
        list(runtime.stream(frames[:4]))
        runtime.pause()
        paused = np.mean([answer.label == label for answer, label in zip(runtime.stream(frames), labels, strict=True)])
        runtime.reset()
        assert [answer.top for answer in runtime.stream(frames)] == expected
    assert paused > np.mean([top[0].label == label for top, label in zip(expected, labels, strict=True)]) + 0.25
