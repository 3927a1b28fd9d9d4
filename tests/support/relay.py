"""Stands in front of the S3 server on loopback, to count its requests and to make it fail."""

import re
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S* HTTP/1.1")
_REFUSALS = {
    "throttling": (b"503 Slow Down", b"SlowDown"),
    "forbidden": (b"403 Forbidden", b"ExpiredToken"),
}


class Relay(socketserver.ThreadingTCPServer):
    """Forwards connections to the S3 server at `port`.

    Attributes:
        mode: "up" forwards everything. "dropping" closes each connection. "throttling" answers 503,
            and "forbidden" 403 with the code ExpiredToken. "holding" delays writes of shards, and
            "silent" everything in both directions, until the mode changes.
        delay: The seconds to wait before forwarding each request.
        lose_reply: Given a request's first line, says whether to close the connection in place of
            the reply. The server has then done what was asked.
        requests: The first line of each request that was forwarded.
        spoiled: How often it has refused a request or closed a connection.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.mode, self.requests, self.spoiled = port, "up", [], 0
        self.delay, self.lose_reply = 0, lambda request: False
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.mode = "dropping"  # which ends the connections that were being held
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client, losing = self.server, self.request, False
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select([client, server], [], [])[0]:
                    data = end.recv(1 << 20)
                    if not data:
                        return
                    while (mode := relay.mode) == "silent" or (
                        mode == "holding" and re.match(rb"PUT \S*/shards/", data)
                    ):
                        time.sleep(0.05)
                    request = end is client and _REQUEST.match(data)
                    is_reply = end is server and not data.startswith(b"HTTP/1.1 100")
                    if mode == "dropping" or (losing and is_reply):
                        relay.spoiled += 1
                        return
                    if request and mode in _REFUSALS:
                        relay.spoiled += 1
                        self.refuse(*_REFUSALS[mode])
                        return
                    if request:
                        time.sleep(relay.delay)
                        relay.requests.append(line := request[0].decode())
                        losing = relay.lose_reply(line)
                    (server if end is client else client).sendall(data)

    def refuse(self, status, code):
        body = b"<Error><Code>%s</Code></Error>" % code
        head = b"HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        self.request.sendall(head % (status, len(body)) + body)
        # Closing with a request's body unread would reset the connection, and lose the reply.
        self.request.shutdown(socket.SHUT_WR)
        while self.request.recv(1 << 20):
            pass
