"""Stands in front of the S3 server on loopback, to count its requests and to make it fail."""

import re
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress

_REQUEST = re.compile(rb"(GET|PUT|HEAD|DELETE) /\S* HTTP/1.1")
_BODY = b"<Error><Code>SlowDown</Code></Error>"
_THROTTLED = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
    len(_BODY),
    _BODY,
)


class Relay(socketserver.ThreadingTCPServer):
    """`mode` is "up", "dropping", "throttling", or "holding", which delays writes of shards."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.mode, self.requests, self.spoiled = port, "up", [], 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select([client, server], [], [])[0]:
                    data = end.recv(1 << 20)
                    if not data:
                        return
                    request = end is client and _REQUEST.match(data)
                    if relay.mode == "dropping" or (request and relay.mode == "throttling"):
                        relay.spoiled += 1
                        if relay.mode == "throttling":
                            client.sendall(_THROTTLED)
                        return
                    while relay.mode == "holding" and re.match(rb"PUT \S*/shards/", data):
                        time.sleep(0.05)
                    if request:
                        relay.requests.append(request[0].decode())
                    (server if end is client else client).sendall(data)
