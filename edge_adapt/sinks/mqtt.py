"""Records to an MQTT broker, which may come and go."""

import logging
import re
import socket
import threading
import time
from collections import deque
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion

from edge_adapt import urls
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.records import BatchReport
from edge_adapt.sinks.base import Record
from edge_adapt.sinks.text import as_json

QUEUE = 1000
"""Messages kept while the broker is away. Past that, the oldest are dropped."""
IN_FLIGHT = 20
CLOSE_SECONDS = 3.0

log = logging.getLogger(__name__)


def topic_level(name: str) -> str:
    """A name as one level of a topic: no separators, wildcards or control characters."""
    return re.sub(r"[^\w.-]+", "_", name).strip("_") or "_"


class Mqtt:
    def __init__(self, url: str, lossless: bool = False) -> None:
        """`url` is mqtt[s]://[user:password@]host[:port][/prefix]. If `lossless`, a connected broker is waited for."""
        try:
            parts = urlsplit(urls.escaped(url))
            port = parts.port or {"mqtt": 1883, "mqtts": 8883}[parts.scheme]
            valid = parts.scheme in ("mqtt", "mqtts") and not re.search("[+#]", url.rpartition("@")[2])
        except (ValueError, KeyError):
            valid = False
        if not valid or not parts.hostname:
            raise EdgeAdaptError(
                "mqtt must look like mqtt://user:password@host:1883/prefix, with no + or # in the prefix"
            )
        self._name, self._lossless = urls.redacted(url), lossless
        self._prefix = parts.path.strip("/") or f"edge-adapt/{topic_level(socket.gethostname())}"
        self._queue: deque[tuple[str, str]] = deque()
        self._sent: deque[paho.MQTTMessageInfo] = deque(maxlen=IN_FLIGHT)
        self._changed = threading.Condition()
        self._closing = self._warned = False
        self.dropped = 0

        client = self._client = paho.Client(CallbackAPIVersion.VERSION2)
        if parts.username:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            client.tls_set()
        client.will_set(f"{self._prefix}/status", "offline", qos=1, retain=True)
        client.max_queued_messages_set(IN_FLIGHT)
        client.reconnect_delay_set(1, 15)
        client.on_connect = self._connected
        client.on_connect_fail = client.on_disconnect = lambda *_: self._warn("cannot reach the broker")
        client.connect_async(parts.hostname, port, keepalive=30)
        client.loop_start()
        self._sender = threading.Thread(target=self._send, name="edge-adapt-mqtt", daemon=True)
        self._sender.start()

    def _connected(self, client: paho.Client, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._warn(f"the broker refused: {reason}")
        else:
            self._warned = False
            # At QoS 0 it does not need a place in the queue, which may be full.
            client.publish(f"{self._prefix}/status", "online", retain=True)

    def _warn(self, cause: str) -> None:
        if not self._warned and not self._closing:
            log.warning("%s: %s; trying again", self._name, cause)
        self._warned = True

    def write(self, record: Record) -> None:
        kind = "batch" if isinstance(record, BatchReport) else "answer"
        with self._changed:
            while self._lossless and len(self._queue) >= QUEUE and self._client.is_connected():
                self._changed.wait(0.1)
            if len(self._queue) >= QUEUE:
                self._queue.popleft()
                self.dropped += 1
            self._queue.append((f"{self._prefix}/{topic_level(record.source)}/{kind}", as_json(record)))
            self._changed.notify_all()

    def _send(self) -> None:
        while not self._closing:
            with self._changed:
                if not self._queue or not self._client.is_connected():
                    self._changed.wait(0.2)
                    continue
                sent = self._client.publish(*self._queue[0], qos=1)
                if sent.rc == paho.MQTT_ERR_QUEUE_SIZE:
                    self._changed.wait(0.005)
                else:
                    self._queue.popleft()
                    self._sent.append(sent)
                    self._changed.notify_all()

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._queue and time.monotonic() < deadline:
            time.sleep(0.01)
        self._closing = True
        self._sender.join()
        if self._client.is_connected():
            self._sent.append(self._client.publish(f"{self._prefix}/status", "offline", retain=True))
            for sent in self._sent:
                if sent.rc == paho.MQTT_ERR_SUCCESS:
                    sent.wait_for_publish(max(0.1, deadline - time.monotonic()))
        self._client.disconnect()
        self._client.loop_stop()
        if lost := self.dropped + len(self._queue):
            log.warning("%s: %d messages were not delivered", self._name, lost)
