import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image
from support import COMMAND, command, free_port, listening, program, records, running, until

from edge_adapt import Runtime, urls
from edge_adapt.pipeline import Pipeline
from edge_adapt.records import Failure
from edge_adapt.runtime import decoded
from edge_adapt.sources import Source, SourceSpec, open_sources, video, watched

PATTERN = ("-f", "lavfi", "-i", "testsrc=size=160x120:rate=20")


def ffmpeg(*words):
    return [program("ffmpeg"), "-v", "quiet", "-y", *map(str, words)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "a: clip.mp4"
    subprocess.run(ffmpeg(*PATTERN, "-t", 2, "-pix_fmt", "yuv420p", path), check=True)
    return path


def read(bundle, location, **options):
    [source] = open_sources([SourceSpec(str(location), **options)])
    with Runtime(bundle, method="none", engine="onnx") as runtime:
        return [decoded(item) for item in source.read(runtime, threading.Event())]


@contextlib.contextmanager
def piped(bundle, sources, listener=None):
    """Run a pipeline on a thread, and give it with its answers so far."""
    answers = []
    with Runtime(bundle, engine="onnx", live=True) as runtime:
        pipeline = Pipeline(runtime, sources, listener or (lambda _, answer: answers.append(answer)))
        thread = threading.Thread(target=pipeline.run)
        thread.start()
        try:
            yield pipeline, answers
        finally:
            pipeline.stop.set()
            thread.join()


def test_a_video_gives_every_frame_or_a_capped_rate(bundle, clip):
    assert [frame.id for frame in read(bundle, clip)] == list(range(40))
    assert [frame.id for frame in read(bundle, clip, fps=5)] == list(range(0, 40, 4))


def test_a_phone_video_is_made_upright_and_then_cropped(bundle, clip, tmp_path):
    turned, still = tmp_path / "turned.mp4", tmp_path / "still.png"
    if subprocess.run(ffmpeg("-display_rotation", 90, "-i", clip, "-c", "copy", turned)).returncode:
        subprocess.run(ffmpeg("-i", clip, "-c", "copy", "-metadata:s:v", "rotate=90", turned), check=True)
    subprocess.run(ffmpeg("-i", turned, "-frames:v", 1, still), check=True)
    assert Image.open(still).size == (120, 160)
    found, expected = (read(bundle, path, crop=(0, 0, 0.5, 1))[0].pixels for path in (turned, still))
    assert np.abs(found.astype(int) - expected).mean() < 3


def test_a_video_whose_title_is_not_utf_8_is_read(bundle, clip, tmp_path):
    title = os.fsdecode("title=Entrée".encode("latin-1"))
    subprocess.run(ffmpeg("-i", clip, "-metadata", title, tmp_path / "titled.avi"), check=True)
    assert [frame.id for frame in read(bundle, tmp_path / "titled.avi")] == list(range(40))


def test_a_file_that_is_no_video_gives_one_error(bundle, tmp_path):
    (tmp_path / "a.mp4").write_text("hello")
    [failure] = read(bundle, tmp_path / "a.mp4")
    assert "cannot read the video" in failure.error


@pytest.mark.parametrize("codec", ["mjpeg", "h264"])
def test_a_pipe_loses_no_frame(bundle, codec):
    with running(*ffmpeg(*PATTERN, "-t", 5, "-f", codec, "-"), stdout=subprocess.PIPE) as camera:
        done = command("run", bundle, "-", "--engine", "onnx", stdin=camera.stdout)
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == list(range(100))


def test_http_mjpeg_and_dead_cameras_beside_it(bundle, monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 2)
    url = f"http://127.0.0.1:{free_port()}/cam"
    specs = [SourceSpec("/dev/null"), SourceSpec(f"rtsp://127.0.0.1:{free_port()}/dead"), SourceSpec(url)]
    sources = open_sources(specs)
    with running(*ffmpeg("-re", *PATTERN, "-f", "mpjpeg", "-listen", 1, url)), piped(bundle, sources) as (_, answers):
        until(lambda: len(answers) > 20)
        assert [source.connected for source in sources] == [False, False, True]
    assert {answer.source for answer in answers} == {url}


def test_rtsp_recovers_from_a_restart_and_never_shows_its_password(bundle, tmp_path):
    port, password, out = free_port(), "p@ss#w0rd", tmp_path / "out.jsonl"
    users = [
        {"user": "any", "permissions": [{"action": "publish"}]},
        {"user": "me", "pass": password, "permissions": [{"action": "read"}]},
    ]
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "authInternalUsers": users,
        "paths": {"cam": {}},
    }
    (tmp_path / "m.yml").write_text(
        json.dumps(settings | {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"]})
    )
    publish = ffmpeg(
        "-re", *PATTERN, "-c:v", "libx264", "-g", 10, "-tune", "zerolatency", "-rtsp_transport", "tcp", "-f", "rtsp"
    )
    words = (
        "run",
        bundle,
        f"rtsp://me:{password}@127.0.0.1:{port}/cam",
        "--out",
        out,
        "--metrics",
        tmp_path / "m.jsonl",
    )
    with running(
        *COMMAND, *words, "--state", tmp_path / "state", "--engine", "onnx", stderr=subprocess.PIPE, text=True
    ) as run:
        for _ in range(2):
            with running(program("mediamtx"), tmp_path / "m.yml", stdout=subprocess.DEVNULL, cwd=tmp_path):
                until(lambda: listening(port))
                goal = len(records(out)) + 50
                with running(*publish, f"rtsp://127.0.0.1:{port}/cam"):
                    until(lambda goal=goal: len(records(out)) > goal)
        run.send_signal(signal.SIGTERM)
        log = run.communicate()[1]
    assert (run.returncode, log.count(": connected")) == (0, 2)
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "m.yml"]
    assert any(path.suffix == ".state" for path in written)
    assert "w0rd" not in log + str(written)
    assert not any(b"w0rd" in path.read_bytes() for path in written)


@given(strategies.text("ab1@#:/?&! +=", min_size=1))
def test_any_password_is_escaped_and_redacted(password):
    url = f"rtsp://me:{password}@camera.example:554/a?b=1"
    parts = urlsplit(urls.escaped(url))
    assert (unquote(parts.password), parts.hostname) == (password, "camera.example")
    assert urls.escaped(urls.escaped(url)) == urls.escaped(url)
    assert urls.redacted(url) == "rtsp://camera.example:554/a?b=1"


def test_secrets_elsewhere_in_a_url_are_redacted():
    assert urls.redacted("http://cam.example/v?user=a&pwd=secret&n=1") == "http://cam.example/v?user=a&pwd=***&n=1"
    assert urls.redacted("rtsp://secret@cam.example/v") == "rtsp://cam.example/v"


class Flood(Source):
    endless = live = True

    def read(self, runtime, stop):
        for number in range(300):
            yield runtime.prepare(np.full((8, 8, 3), number % 256, np.uint8), self.name, number)
        self.total = 300
        stop.wait()


def test_a_live_source_faster_than_the_model_loses_its_oldest_frames(bundle):
    source, answers = Flood(SourceSpec("flood"), "flood"), []

    def stalled(_, answer):
        until(lambda: source.total)
        answers.append(answer.id)

    with piped(bundle, [source], stalled) as (pipeline, _):
        until(lambda: answers[-1:] == [299])
    assert len(answers) <= 16
    assert len(answers) + pipeline.dropped["flood"] == pipeline.received["flood"] == 300


def test_a_watched_folder_reads_each_file_once_when_complete_and_resumes(bundle, site, tmp_path, monkeypatch):
    monkeypatch.setattr(watched, "POLL_SECONDS", 0.02)
    inbox, data = tmp_path / "inbox", site[0].path.read_bytes()
    inbox.mkdir()

    def watch():
        return piped(bundle, open_sources([SourceSpec(str(inbox), watch=True)], tmp_path))

    with watch() as (_, answers):
        (inbox / "slow.png").write_bytes(data[:200])
        time.sleep(0.2)
        shutil.copy(site[1].path, inbox / "whole.png")
        until(lambda: answers)
        (inbox / "slow.png").write_bytes(data)
        until(lambda: len(answers) == 2)
    shutil.copy(site[2].path, inbox / "arrived-while-down.png")
    os.utime(inbox / "arrived-while-down.png", (0, 0))
    (inbox / "empty.png").touch()
    monkeypatch.setattr(watched, "GIVE_UP_SECONDS", 0.3)
    with watch() as (_, later):
        until(lambda: len(later) == 2)
    found = [(answer.id, isinstance(answer, Failure)) for answer in answers + later]
    names = ("whole", "slow", "arrived-while-down", "empty")
    assert found == [(str(inbox / f"{name}.png"), name == "empty") for name in names]
