"""An oslo.messaging client and server, driven by lines of JSON on standard input.

Each command gets one line in answer, and so does each call of the method `note`.
"""

import json
import logging
import os
import sys
import threading
import time
import traceback
from typing import Any

import kombu  # type: ignore
import oslo_messaging  # type: ignore
from oslo_config import cfg  # type: ignore

URL = sys.argv[1]
OUTPUT = threading.Lock()


def say(value: object) -> None:
    with OUTPUT:
        print(json.dumps(value), flush=True)


class Endpoint:
    target = oslo_messaging.Target(version="1.2")

    def __init__(self, host: str) -> None:
        self.host = host

    def echo(self, context: Any, value: object) -> object:
        return value

    def whoami(self, context: Any) -> object:
        return {"host": self.host, "is_admin": context.is_admin}

    def note(self, context: Any, value: object) -> None:
        say({"noted": value})

    def fail(self, context: Any) -> None:
        raise ValueError("as asked")

    def sleep(self, context: Any, seconds: float) -> None:
        time.sleep(seconds)


class NamespacedEndpoint:
    target = oslo_messaging.Target(version="1.0", namespace="inner")

    def whoami(self, context: Any) -> str:
        return "inner"


class Peer:
    def __init__(self) -> None:
        cfg.CONF([])
        oslo_messaging.set_transport_defaults("neutron")
        self.transport = oslo_messaging.get_rpc_transport(cfg.CONF, URL)

    def serve(self, topic: str, host: str) -> None:
        # This takes longer to load than all the rest, and many peers only send.
        from neutron_lib import rpc  # type: ignore

        oslo_messaging.get_rpc_server(
            self.transport,
            oslo_messaging.Target(topic=topic, server=host),
            [Endpoint(host), NamespacedEndpoint()],
            serializer=rpc.RequestContextSerializer(),
        ).start()

    def client(self, target: dict[str, Any]) -> Any:
        return oslo_messaging.get_rpc_client(
            self.transport, oslo_messaging.Target(**target)
        )

    def call(self, target: dict[str, Any], method: str) -> object:
        try:
            return self.client(target).call({}, method)
        except oslo_messaging.RemoteError as error:
            return [error.exc_type, error.value]

    def cast(self, target: dict[str, Any], count: int) -> None:
        client = self.client(target)
        for number in range(count):
            client.cast({"request_id": "req-1"}, "count", number=number)

    def publish(self, queue: str, bodies: list[str]) -> None:
        with kombu.Connection(URL.replace("rabbit", "amqp", 1)) as connection:
            producer = connection.Producer()
            for body in bodies:
                producer.publish(body, routing_key=queue)


def main() -> None:
    # The tests raise errors and take the broker away on purpose.
    logging.disable(logging.ERROR)
    peer = Peer()
    for line in sys.stdin:
        command, arguments = json.loads(line)
        say(getattr(peer, command)(**arguments))


if __name__ == "__main__":
    try:
        main()
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    # The servers' threads would keep the process alive.
    os._exit(0)
