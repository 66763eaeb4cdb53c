import numpy as np
import pytest
from PIL import Image
from support import essence

from edge_adapt import Runtime
from edge_adapt.adaptation import audit
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.stem import Stem

ONLY = np.eye(5)


def audited(pairs, familiar=False, nearness=(0, 0), check=None):
    """An audit of a camera that answers with class 0, after blocks of these (adapted, frozen) labels."""
    check = check or audit.Audit(5)
    check.begin(ONLY[0], familiar)
    while check.frames_left:
        for labels in pairs:
            check.count(labels, nearness)
        check.end_block(ONLY[0], familiar)
    return check


@pytest.mark.parametrize(
    ("pairs", "suspends"),
    [
        ([(0, 0)] * 14 + [(1, 0)] * 2, True),
        ([(0, 0)] * 14 + [(0, 1)] * 2, False),
        ([(0, 0)] * 14 + [(1, 0), (0, 2)], False),
        ([(label % 5, 0) for label in range(16)], False),
        ([(0, 0)] * 10 + [(1, 1)] * 4 + [(0, 1)] * 2, True),
        ([(0, 0)] * 11 + [(0, 1)] * 5, True),
        ([(0, 0)] * 3 + [(1, 1)] * 5 + [(0, 1)] * 8, True),
        ([(0, 1)] * 16, False),
        ([], False),
    ],
    ids=[
        "loses",
        "wins",
        "draws",
        "ends a collapse",
        "takes from a rival",
        "empties a rival",
        "swaps the leader",
        "cures a collapse",
        "still scene",
    ],
)
@pytest.mark.parametrize("familiar", [True, False])
def test_adapting_is_suspended_only_when_a_class_that_may_be_the_common_one_loses(pairs, suspends, familiar):
    assert audited(pairs, familiar).suspends == suspends


@pytest.mark.parametrize(("nearness", "suspends"), [((-4, -0.5), True), ((-0.6, -0.5), False), ((-4, -3), False)])
def test_what_looks_like_a_cure_is_harm_if_it_takes_frames_from_prototypes_that_they_were_near(nearness, suspends):
    assert audited([(0, 1)] * 16, nearness=nearness).suspends == suspends


def test_a_suspension_holds_until_its_class_stops_losing():
    faded = [(0, 0)] * 14 + [(0, 1)] * 2
    assert not audited(faded).suspends
    check = audited([(0, 0)] * 11 + [(0, 1)] * 5)
    assert audited(faded, check=check).suspends
    assert not audited([(0, 0)] * 14 + [(1, 1)] * 2, check=check).suspends
    assert not audited(faded, check=check).suspends


def test_a_class_that_leads_a_shuffled_stream_by_chance_has_no_rivals():
    tally = np.array([[8, 14, 17, 13, 38, 3, 3], [3, 21, 22, 12, 26, 1, 11]])
    assert not audit.harmed_classes(tally, np.zeros(7, bool), familiar=True, at_home=True).any()


@pytest.mark.parametrize(("at_home", "harmed"), [(True, [6]), (False, [])])
def test_a_change_of_leader_excuses_no_lesser_rival_of_a_model_that_is_at_home(at_home, harmed):
    tally = np.array([[2, 1, 47, 9, 4, 0, 5, 0, 27, 1], [3, 1, 23, 10, 12, 0, 17, 0, 29, 1]])
    assert np.flatnonzero(audit.harmed_classes(tally, np.zeros(10, bool), True, at_home)).tolist() == harmed


def test_plain_harm_suspends_before_the_audit_is_over():
    check, verdicts = audit.Audit(5), []
    check.begin(ONLY[0], familiar=False)
    for lost in (2, 2, 0, 0, 0, -4):
        for frame in range(16):
            check.count((int(frame < lost), int(frame < -lost)), (0, 0))
        check.end_block(ONLY[0], familiar=False)
        verdicts.append(check.suspends)
    assert verdicts == [False, True, True, True, True, False]


def test_a_suspension_ends_when_another_class_takes_over():
    check = audited([(0, 0)] * 14 + [(1, 0)] * 2)
    check.end_block(ONLY[0], familiar=False)
    assert check.suspends
    check.end_block(ONLY[3], familiar=False)
    assert not check.suspends


def test_a_suspension_for_a_rival_holds_while_the_frozen_models_mix_does():
    check = audited([(0, 0)] * 3 + [(1, 1)] * 5 + [(0, 1)] * 8)
    for recent in ([11, 5, 0, 0, 0], [7, 9, 0, 0, 0], [3, 13, 0, 0, 0]):
        check.end_block(np.array(recent), familiar=False)
    assert check.suspends


@pytest.mark.parametrize("familiar", [True, False])
def test_a_common_class_short_of_dominant_is_protected_where_labels_can_be_believed(familiar):
    check = audit.Audit(5)
    check.begin(4 * np.array([6, 3, 3, 2, 2]), familiar)
    assert bool(check.frames_left) == familiar
    pairs = [(0, 0)] * 6 + [(1, 0)] * 2 + [(label, label) for label in (1, 2, 3, 4)] * 2
    assert audited(pairs, familiar).suspends == familiar


@pytest.mark.parametrize("recent", [[20, 16, 12, 12, 4], [6, 3, 3, 2, 2]], ids=["even", "uneven by chance"])
def test_a_shuffled_stream_pays_for_no_audit(recent):
    check = audit.Audit(5)
    check.begin(np.array(recent), familiar=True)
    assert not check.frames_left


@pytest.fixture
def threes(digits, monkeypatch):
    """Clean images of one class, and a stem whose site statistics turn a quarter of them into ones."""
    run, one = Stem.run, np.asarray(Image.open(min((digits / "lab/one").iterdir())))

    def harmful(self, frames, site=None, pin=True):
        return run(self, [frame if site is None or frame.sum() // 3 % 4 else one for frame in frames], site, pin)

    monkeypatch.setattr(Stem, "run", harmful)
    return sorted((digits / "lab/three").iterdir()) * 4


def test_the_frozen_model_takes_over_from_harmful_statistics(bundle, threes):
    def right(**options):
        with Runtime(bundle, **options) as runtime:
            return np.mean([answer.label == "three" for answer in runtime.stream(threes)][128:])

    assert right(tuning=Tuning(audit=False)) < right(method="none") == right()


def test_shadow_mode_records_what_adapting_would_have_answered(bundle, threes):
    with Runtime(bundle) as adapting, Runtime(bundle, method="shadow") as shadow:
        assert [a.adapted_label for a in shadow.stream(threes)] == [a.label for a in adapting.stream(threes)]


def test_a_restart_during_an_audit_changes_no_answer(bundle, threes, tmp_path):
    reports, parts = [], []
    with Runtime(bundle, on_batch=reports.append) as runtime:
        whole = list(runtime.stream(threes))
    for part in (threes[:53], threes[53:131], threes[131:]):
        with Runtime(bundle, state=tmp_path) as runtime:
            parts += runtime.stream(part)
    assert any("suspension" in report.events for report in reports)
    assert essence(parts) == essence(whole)
