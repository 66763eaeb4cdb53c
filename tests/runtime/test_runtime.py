import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support import essence, learned, same_arrays

from edge_adapt import EdgeAdaptError, Failure, ImageError, Runtime


def test_every_form_of_an_image_gets_the_same_answer(bundle, site):
    path = site[0].path
    forms = [path, str(path), path.read_bytes(), Image.open(path), np.asarray(Image.open(path))]
    with Runtime(bundle, method="none") as runtime:
        answers = [runtime.predict(form) for form in forms]
    assert len({tuple(answer.top) for answer in answers}) == 1
    assert [answer.id for answer in answers] == [str(path), str(path), 2, 3, 4]


def test_a_frame_is_answered_before_it_is_learned_from(bundle, frames):
    with Runtime(bundle) as learning, Runtime(bundle) as paused:
        for runtime in (learning, paused):
            list(runtime.stream(frames[:127]))
        paused.pause()
        assert learning.predict(frames[127]).top == paused.predict(frames[127]).top
        assert learning.predict(frames[128]).top != paused.predict(frames[128]).top


def test_a_partial_batch_is_reported_and_stays_pending(bundle, frames):
    reports = []
    with Runtime(bundle, on_batch=reports.append) as runtime:
        list(runtime.stream(frames[:150]))
    assert [(report.batch, report.frames) for report in reports] == [(1, 64), (2, 64), (3, 22)]
    assert reports[1].prototype_loss > 0
    assert reports[2].prototype_loss is None
    assert list(reports[0].latency_ms) == ["decode", "stem", "head", "update"]
    assert 0 < len(learned(runtime)["pending/x"]) <= 22


def test_a_stream_answers_without_waiting_for_more_frames(bundle, frames):
    answered = threading.Event()

    def camera():
        yield frames[0]
        assert answered.wait(60)

    with Runtime(bundle) as runtime:
        for _ in runtime.stream(camera()):
            answered.set()
    assert answered.is_set()


def test_a_camera_may_reuse_its_buffer(bundle, frames):
    def camera():
        buffer = np.empty_like(frames[0])
        for frame in frames[:100]:
            buffer[:] = frame
            yield buffer

    with Runtime(bundle) as reused, Runtime(bundle) as fresh:
        assert essence(reused.stream(camera())) == essence(fresh.stream(frames[:100]))


def test_bad_frames_leave_what_was_learned_untouched(bundle, frames):
    bad = [np.full((9, 9, 3), np.nan), np.zeros((3, 9, 9), np.uint8), np.zeros((1, 1, 3), np.uint8), b"", "no.jpg", io]
    with Runtime(bundle) as runtime:
        list(runtime.stream(frames[:70]))
        before = learned(runtime)
        assert all(isinstance(answer, Failure) for answer in runtime.stream(bad))
        with pytest.raises(ImageError, match="NaN"):
            runtime.predict(bad[0])
        assert same_arrays(before, learned(runtime))


def test_sources_share_the_stem_but_not_what_they_learn(bundle, frames):
    with Runtime(bundle) as alone, Runtime(bundle) as shared:
        mixed = [(shared.predict(255 - frame, "other"), shared.predict(frame))[1] for frame in frames[:200]]
        assert essence(mixed) == essence(alone.stream(frames[:200]))


def test_shadow_mode_answers_frozen_and_records_the_adapted_label(bundle, frames):
    answers, reports = {}, []
    for method in ("none", "adapac", "shadow"):
        reports.clear()
        with Runtime(bundle, method=method, on_batch=reports.append) as runtime:
            answers[method] = list(runtime.stream(frames[:256]))
    assert [answer.top for answer in answers["shadow"]] == [answer.top for answer in answers["none"]]
    assert [answer.adapted_label for answer in answers["shadow"]] == [answer.label for answer in answers["adapac"]]
    differing = np.mean([answer.label != answer.adapted_label for answer in answers["shadow"][-64:]])
    assert reports[-1].disagreement == pytest.approx(differing, abs=1e-4)
    assert differing > 0


def test_reset_returns_to_the_frozen_model(bundle, frames):
    with Runtime(bundle) as runtime:
        first = runtime.predict(frames[0])
        list(runtime.stream(frames[1:200]))
        runtime.reset()
        assert runtime.predict(frames[0]).top == first.top


@pytest.mark.parametrize("live", [False, True])
def test_several_threads_may_call_at_once(bundle, frames, live):
    reports = []
    with Runtime(bundle, live=live, on_batch=reports.append) as runtime, ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(runtime.predict, frames[:600]))
    assert sorted(answer.id for answer in answers) == list(range(600))
    assert sum(report.frames for report in reports) == 600


def test_a_live_answer_does_not_wait_for_an_update(bundle, digits):
    release = threading.Event()
    known = sorted((digits / "lab").glob("*/*.png"), key=lambda path: path.name)
    with Runtime(bundle, live=True) as runtime:
        runtime._worker.submit(lambda: release.wait(60))
        answers = list(runtime.stream(known[:200]))
        assert learned(runtime)["memory/frame"].size == 0
        release.set()
    assert len(answers) == 200
    assert learned(runtime)["memory/frame"].size > 0


def test_misuse_is_named(bundle, frames):
    with pytest.raises(EdgeAdaptError, match="nnapi provider is not in this ONNX Runtime"):
        Runtime(bundle, provider="nnapi")
    with pytest.raises(EdgeAdaptError, match="method must be"):
        Runtime(bundle, method="tent")
    with Runtime(bundle) as runtime, pytest.raises(EdgeAdaptError, match="call predict"):
        next(runtime.stream("photo.jpg"))
    with pytest.raises(EdgeAdaptError, match="closed"):
        runtime.predict(frames[0])
