"""Helpers that tests share."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from torch import nn

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-m", "edge_adapt"]


def command(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def program(name):
    """The path of a program that `.ci/run` installs. Elsewhere, a test that lacks it is skipped."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


@contextlib.contextmanager
def running(*words, **options):
    with subprocess.Popen(list(map(str, words)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def records(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def essence(answers):
    """The parts of predictions that must repeat exactly."""
    return [(answer.label, answer.top, answer.reliable, answer.flags) for answer in answers]


def same_arrays(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def learned(runtime, source="default"):
    return runtime._sources[source].adapter.state()


class Tiny(nn.Module):
    """A user's own model, with nothing of ours in it."""

    def __init__(self, classes=2, width=8):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
            *(nn.Conv2d(4, width, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )
        self.out = nn.Linear(width, classes)

    def forward(self, x):
        return self.out(self.body(x)).log_softmax(1)
