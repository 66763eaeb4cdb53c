import contextlib
import csv
import json
import subprocess

import pytest
from paho.mqtt import client as paho
from support import COMMAND, free_port, listening, program, running, until

from edge_adapt.records import Failure, Prediction
from edge_adapt.sinks import mqtt
from edge_adapt.sinks.filters import Filter
from edge_adapt.sinks.text import open_text


def answer(label="cat", confidence=0.9, identity=0, source="gate"):
    return Prediction(identity, source, label, confidence, [], True, [], "2027-01-01T00:00:00+00:00", 1.0, "abc")


def write(path, records, **options):
    with contextlib.closing(open_text(str(path), **options)) as sink:
        for record in records:
            sink.write(record)


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


each_format = pytest.mark.parametrize(("name", "read"), [("a.jsonl", lines), ("a.csv", table)])


@each_format
def test_a_restart_appends_and_any_text_survives(tmp_path, name, read):
    write(tmp_path / name, [answer('é,"\n')])
    write(tmp_path / name, [Failure("bad\udcff.png", "gate", "cut short")])
    first, second = read(tmp_path / name)
    assert (first["label"], second["error"]) == ('é,"\n', "cut short")


@each_format
def test_logs_are_bounded_and_keep_the_newest(tmp_path, name, read):
    write(tmp_path / name, [answer(identity=number) for number in range(500)], limit=2000)
    assert [path.stat().st_size <= 2000 for path in tmp_path.iterdir()] == [True] * 5
    kept = [int(row["id"]) for end in (".4", ".3", ".2", ".1", "") for row in read(tmp_path / (name + end))]
    assert kept == list(range(kept[0], 500))


def test_half_a_line_from_a_power_cut_spoils_nothing_after_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "sou')
    write(tmp_path / "a.jsonl", [answer()])
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[1])["label"] == "cat"


def test_a_full_disk_costs_a_camera_one_warning(caplog):
    write("/dev/full", [answer()] * 3, tolerant=True)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("text", ["=1+1", "+1", "-a", "@SUM(A1)", "\tx", " =1", "007", "1-2", "1e5"])
def test_a_spreadsheet_keeps_names_as_text(tmp_path, text):
    write(tmp_path / "a.csv", [answer(text, identity=text), answer("7", identity="1.jpg")])
    assert [(row["id"], row["label"]) for row in table(tmp_path / "a.csv")] == [(f"'{text}",) * 2, ("1.jpg", "7")]


def test_thresholds_are_per_class():
    wanted = Filter(["cat", "dog"], {"cat": 0.9, "*": 0.5})
    assert [wanted(answer(*case)) for case in (("cat", 0.8), ("dog", 0.8), ("dog", 0.4))] == [False, True, False]


def test_only_confirmed_changes_pass():
    wanted = Filter(["a", "b"], {}, confirm=2)
    assert [index for index, label in enumerate("aaabaabbba") if wanted(answer(label))] == [1, 7]
    assert not wanted(answer("a", source="yard"))


@contextlib.contextmanager
def broker(port):
    with running(program("mosquitto"), "-p", port, stderr=subprocess.DEVNULL):
        until(lambda: listening(port))
        received, client = [], paho.Client(paho.CallbackAPIVersion.VERSION2)
        client.on_message = lambda _, __, message: received.append((message.topic, message.payload.decode()))
        client.connect("127.0.0.1", port)
        client.subscribe("#", qos=1)
        client.loop_start()
        yield received
        client.disconnect()
        client.loop_stop()


def test_mqtt_outlives_its_broker_with_a_bounded_queue():
    port = free_port()
    with broker(port) as received:
        sink = mqtt.Mqtt(f"mqtt://user:p@ss#1@127.0.0.1:{port}/site")
        sink.write(answer(source="a/b+#"))
        until(lambda: len(received) == 2)
        assert dict(received)["site/status"] == "online"
        assert json.loads(dict(received)["site/a_b/answer"])["label"] == "cat"
    until(lambda: not sink._client.is_connected())
    for number in range(mqtt.QUEUE + 50):
        sink.write(answer(identity=number))
    assert sink.dropped == 50
    with broker(port) as received:
        until(sink._client.is_connected)
        sink.write(answer(identity="last"))
        until(lambda: any('"last"' in payload for _, payload in received))
        sink.close()
        until(lambda: received[-1] == ("site/status", "offline"))


def test_the_broker_announces_a_killed_process(bundle, tmp_path):
    port = free_port()
    with broker(port) as received:
        with running(
            *COMMAND, "run", bundle, tmp_path, "--watch", "--engine", "onnx", "--mqtt", f"mqtt://127.0.0.1:{port}/x"
        ):
            until(lambda: received == [("x/status", "online")])
        until(lambda: received[-1] == ("x/status", "offline"))
