import contextlib
import http.client
import io
import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import COMMAND, ROOT, free_port, listening, program, running, until

from edge_adapt import Runtime
from edge_adapt.serve import uploads

NAME = '<img src=x onerror="document.title=1">'
TOKEN = {"Authorization": "Bearer sesame"}


@contextlib.contextmanager
def serving(bundle, *words):
    port = free_port()
    with running(*COMMAND, "serve", bundle, "--port", port, "--engine", "onnx", *words) as process:
        until(lambda: listening(port))
        yield port, process


@pytest.fixture(scope="module")
def port(bundle):
    with serving(bundle) as (port, _):
        yield port


@pytest.fixture(scope="module")
def guarded(bundle, digits):
    with serving(bundle, digits / "site", "--fps", 10, "--name", NAME, "--token", "sesame") as (port, _):
        yield port


def ask(port, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        data = response.read()
        return response.status, json.loads(data) if "json" in response.getheader("Content-Type") else data


def form(*files):
    parts = [
        b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + data + b"\r\n" for data in files
    ]
    return b"".join(parts) + b"--x--\r\n", {"Content-Type": "multipart/form-data; boundary=x"}


def test_raw_and_multipart_uploads_get_the_runtimes_answer(port, bundle, site):
    data = site[0].path.read_bytes()
    with Runtime(bundle, engine="onnx") as runtime:
        expected = runtime.predict(data).record()["top"]
    ask(port, "/reset", b"")
    assert ask(port, "/predict", data)[1]["top"] == ask(port, "/predict", *form(data))[1]["top"] == expected


def test_clients_at_once_each_get_their_own_answer(port, bundle, site):
    images = [sample.path.read_bytes() for sample in site[:80]]
    with Runtime(bundle, method="none", engine="onnx") as runtime:
        expected = [answer.record()["top"] for answer in runtime.stream(images)]
    for action in ("/reset", "/pause"):
        ask(port, action, b"")
    with ThreadPoolExecutor(8) as clients:
        assert [body["top"] for _, body in clients.map(lambda data: ask(port, "/predict", data), images)] == expected
    ask(port, "/resume", b"")


def test_bad_and_oversized_uploads_are_refused(port, site):
    huge = io.BytesIO()
    Image.new("1", (9000, 9000)).save(huge, "png")
    assert ask(port, "/predict", b"hello")[0] == ask(port, "/predict", b"")[0] == 400
    assert ask(port, "/predict", *form(b"a", b"b"))[0] == ask(port, "/predict", b"junk", form()[1])[0] == 400
    assert ask(port, "/predict", huge.getvalue())[0] == 413
    assert ask(port, "/predict", b"", {"Content-Length": uploads.MAX_UPLOAD + 1})[0] == 413


def test_overload_gets_429_and_passes(port, site):
    with contextlib.ExitStack() as stalled:
        for _ in range(uploads.MOST_REQUESTS):
            client = stalled.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n")
        until(lambda: ask(port, "/predict", b"x")[0] == 429)
        assert ask(port, "/healthz") == (200, {"status": "ok", "sources_down": 0})
    until(lambda: ask(port, "/predict", site[0].path.read_bytes())[0] == 200)


@pytest.mark.parametrize("path", ["/predict", "/reset", "/pause"])
@pytest.mark.parametrize("headers", [{"Origin": "http://other.example"}, {"Origin": "null"}, {"Host": "other.example"}])
def test_another_origin_is_refused(port, path, headers):
    assert ask(port, path, b"x", headers)[0] == 403


def test_other_addresses_need_a_token(bundle, guarded, refused):
    assert "needs a token" in refused("serve", bundle, "--host", "0.0.0.0")
    assert [ask(guarded, path)[0] for path in ("/status", "/metrics", "/healthz")] == [401, 401, 200]
    assert ask(guarded, "/reset", b"", {"Authorization": "Bearer wrong"})[0] == 401
    assert ask(guarded, "/pause?source=nobody", b"", TOKEN)[0] == 404


def test_prometheus_accepts_the_metrics_and_the_scrape_configuration(guarded, tmp_path):
    until(lambda: b"edge_adapt_latency_seconds_count" in ask(guarded, "/metrics", headers=TOKEN)[1])
    text = ask(guarded, "/metrics", headers=TOKEN)[1]
    subprocess.run([program("promtool"), "check", "metrics"], input=text, check=True)
    assert all(
        f"edge_adapt_{name}".encode() in text
        for name in ("frames_total", "drift", "rollbacks_total", "resident_memory")
    )

    shipped, web = (ROOT / "deploy/prometheus.yml").read_text(), free_port()
    (tmp_path / "p.yml").write_text(shipped.replace("gate.example:8080", f"127.0.0.1:{guarded}").replace("15s", "1s"))
    (tmp_path / "edge-adapt.token").write_text("sesame\n")
    words = ("--config.file=p.yml", f"--web.listen-address=127.0.0.1:{web}", "--storage.tsdb.path=data")
    with running(program("prometheus"), *words, cwd=tmp_path, stderr=subprocess.DEVNULL):
        until(lambda: listening(web) and "http" in str(ask(web, "/api/v1/query?query=edge_adapt_frames_total")[1]))


def test_sigterm_saves_state_and_no_frame_reaches_the_disk(bundle, site, tmp_path):
    with serving(bundle, "--state", tmp_path) as (port, process):
        assert ask(port, "/predict", site[0].path.read_bytes())[1]["id"] == 0
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert {path.suffix for path in tmp_path.iterdir()} <= {"", ".state"}
    with serving(bundle, "--state", tmp_path) as (port, _):
        assert ask(port, "/predict", site[1].path.read_bytes())[1]["id"] == 1


def test_the_page_works_on_a_phone(guarded, site):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page, requests = browser.new_page(viewport={"width": 375, "height": 700}), []
        page.on("request", lambda request: requests.append(request.url))
        expect.set_options(timeout=60_000)
        page.goto(f"http://127.0.0.1:{guarded}")
        page.fill("#token", "sesame")
        page.click("#login button")
        card = page.locator(".source", has_text=NAME)
        expect(card.locator(".latest img")).to_be_visible()
        expect(card.locator(".chart strong").first).to_contain_text("ms")
        expect(card.locator(".unsure img").first).to_be_visible()
        card.get_by_text("Pause").click()
        expect(card.locator(".state")).to_have_text("paused")
        assert b"} 1.0" in ask(guarded, "/metrics", headers=TOKEN)[1].split(b"TYPE edge_adapt_paused")[1].split(b"#")[0]
        card.get_by_text("Resume").click()
        expect(card.locator(".state")).to_have_text("adapting")

        page.locator("#upload input").first.set_input_files(site[0].path)
        expect(page.locator("#result")).to_contain_text("%")
        dropped = page.evaluate_handle(
            "() => { const d = new DataTransfer(); d.items.add(new File(['x'], 'a.txt')); return d }"
        )
        page.dispatch_event("body", "drop", {"dataTransfer": dropped})
        expect(page.locator("#result")).to_contain_text("a.txt: not an image")

        assert page.title() == "edge-adapt"
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert all(url.startswith((f"http://127.0.0.1:{guarded}/", "data:")) for url in requests)
