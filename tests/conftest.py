import hypothesis
import numpy as np
import pytest
from PIL import Image

from edge_adapt import cli, evaluation
from edge_adapt.datasets import read_dataset
from edge_adapt_export import demo

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The demo's folder: `lab`, `installed` and `site` images, a training `run`, and `model.eab`."""
    folder = tmp_path_factory.mktemp("digits")
    demo.run(folder)
    return folder


@pytest.fixture(scope="session")
def bundle(digits):
    return digits / "model.eab"


@pytest.fixture(scope="session")
def site(digits):
    return evaluation.shuffled(read_dataset(digits / "site"))


@pytest.fixture(scope="session")
def frames(site):
    return [np.asarray(Image.open(sample.path)) for sample in site]


@pytest.fixture
def listing(site, tmp_path):
    path = tmp_path / "site.txt"
    path.write_text("\n".join(str(sample.path) for sample in site[:150]))
    return path


@pytest.fixture
def main(capsys):
    """Run the command line in this process. Returns the exit status, standard output and standard error."""

    def call(*words):
        capsys.readouterr()
        status = cli.main([str(word) for word in words])
        return (status, *capsys.readouterr())

    return call


@pytest.fixture
def refused(main):
    """Run a command that must fail with one line, and return that line."""

    def call(*words):
        status, _, error = main(*words)
        assert status == 1
        assert error.count("\n") == 1
        return error

    return call
