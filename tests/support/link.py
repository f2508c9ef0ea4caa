"""A loopback relay that makes a server seem far away, or behind a slow link."""

import contextlib
import socket
import socketserver
import threading
import time
from urllib.parse import urlsplit

from tests.support.processes import free_port, listens, start, wait_until

_CHUNK = 1 << 20


@contextlib.contextmanager
def distant(endpoint, delay=0.0, bytes_per_second=None):
    """Gives an endpoint that adds `delay` to each request. All connections share the rate."""
    port = free_port()
    relay = start(_serve, port, urlsplit(endpoint).port, delay, bytes_per_second)
    try:
        wait_until(lambda: listens(port))
        yield f"http://127.0.0.1:{port}"
    finally:
        relay.kill()


def _serve(port, upstream, delay, bytes_per_second):
    line = threading.Lock()

    def pump(source, sink, before):
        buffer = memoryview(bytearray(_CHUNK // 16 if bytes_per_second else _CHUNK))
        with contextlib.suppress(OSError):
            while count := source.recv_into(buffer):
                before()
                if bytes_per_second:
                    with line:
                        time.sleep(count / bytes_per_second)
                sink.sendall(buffer[:count])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Connection(socketserver.BaseRequestHandler):
        def handle(self):
            answered = threading.Event()
            answered.set()

            def delay_a_new_request():
                if answered.is_set():
                    answered.clear()
                    time.sleep(delay)

            with socket.create_connection(("127.0.0.1", upstream)) as server:
                for each in (server, self.request):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(server, self.request, answered.set), daemon=True).start()
                pump(self.request, server, delay_a_new_request)

    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.ThreadingTCPServer(("127.0.0.1", port), Connection).serve_forever()
