"""One contract, for both engines."""

import subprocess
import sys

import numpy as np
import pytest
from support import essence, learned

from edge_adapt import Runtime
from edge_adapt.head import ENGINES, maths

both = pytest.mark.parametrize("engine", ENGINES)
WEIGHTS = ("hidden", "output", "shift")


def step_inputs(runtime, frames):
    list(runtime.stream(frames[:320]))
    learner = runtime._sources["default"].adapter.learner
    return learner.step_inputs(np.arange(128), np.random.default_rng(0), 1.0) | {"rate": np.array(1, np.float32)}


@both
def test_adapting_wins_accuracy_back(engine, bundle, site, frames):
    accuracy = {}
    for method in ("none", "adapac"):
        with Runtime(bundle, method=method, engine=engine) as runtime:
            accuracy[method] = np.mean([a.label == s.label for a, s in zip(runtime.stream(frames), site, strict=True)])
            assert runtime.describe()["engine"] == engine
    assert accuracy["adapac"] > accuracy["none"] + 0.1


@both
def test_answers_do_not_depend_on_how_frames_are_grouped(engine, bundle, frames):
    with Runtime(bundle, engine=engine) as singly, Runtime(bundle, engine=engine) as together:
        assert essence(map(singly.predict, frames[:300])) == essence(together.stream(frames[:300]))


@both
def test_unreliable_frames_change_the_weights(engine, bundle, frames):
    with Runtime(bundle, engine=engine) as runtime:
        inputs, update = step_inputs(runtime, frames), runtime._shared.engine.update
        inputs["x"][:32] = (inputs["x"][:32] + inputs["x"][32:64]) / 2  # Halfway between two digits.
        result = update(inputs)
        assert 0 < result["reliable"].sum() < 128
        without = update(inputs | {"x_filled": result["reliable"]})
    assert without["losses"][0] == pytest.approx(result["losses"][0])
    assert max(np.abs(result[f"new_weight.{n}"] - without[f"new_weight.{n}"]).max() for n in WEIGHTS) > 1e-5


@both
def test_a_step_is_bounded_has_momentum_and_is_pulled_to_the_source(engine, bundle, frames):
    with Runtime(bundle, engine=engine) as runtime:
        inputs = step_inputs(runtime, frames) | {"step_size": np.array(1e6, np.float32)}
        result = runtime._shared.engine.update(inputs)
    for name in WEIGHTS:
        velocity, weight = result[f"new_velocity.{name}"], inputs[f"weight.{name}"]
        step = velocity - maths.MOMENTUM * inputs[f"velocity.{name}"]
        assert np.linalg.norm(step) == pytest.approx(inputs[f"limit.{name}"], rel=1e-3)
        expected = weight - velocity + 0.02 * (inputs[f"start.{name}"] - weight)
        np.testing.assert_allclose(result[f"new_weight.{name}"], expected, atol=1e-6)


def test_the_engines_agree(bundle, frames):
    labels, states = [], []
    for engine in ENGINES:
        with Runtime(bundle, engine=engine) as runtime:
            labels.append([answer.label for answer in runtime.stream(frames[:192])])
            states.append(learned(runtime))
            labels[-1] += [answer.label for answer in runtime.stream(frames[192:])]
    assert np.mean(np.equal(*labels)) >= 0.99
    assert np.abs(states[0]["head/weight.output"]).max() > 0
    np.testing.assert_allclose(*(state["head/weight.output"] for state in states), atol=1e-4)


def test_a_device_without_pytorch_adapts(bundle, listing):
    script = (
        "import sys; sys.modules.update(dict.fromkeys('torch timm onnx sklearn scipy av aiohttp'.split()));"
        "from edge_adapt.cli import main; sys.exit(main())"
    )
    words = [sys.executable, "-c", script, "run", bundle, listing, "--metrics", "-"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "onnx engine" in done.stderr
    assert '"prototype_loss": 0.' in done.stdout or '"prototype_loss": 1.' in done.stdout
