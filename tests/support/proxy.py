"""A loopback HTTP proxy that breaks requests on demand."""

import base64
import contextlib
import http.client
import http.server
import socket
import struct
import threading
import zlib
from urllib.parse import urlsplit


class FaultyProxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status, "reset", "silence", "lost reply", "cut short" or "flipped bit".

    `code` is the S3 error code that comes with a status, and `expired_key` an access key whose token has expired.
    """

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.fault = lambda method, path: None
        self.code, self.expired_key = "Injected", None
        self.requests, self.bytes_received = [], 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on the faults; that is the point."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        self.server.bytes_received += len(body)
        fault = self.server.fault(self.command, self.path)
        code = self.server.code
        if f"Credential={self.server.expired_key}/" in self.headers.get("Authorization", ""):
            fault, code = 400, "ExpiredToken"
        if fault == "flipped bit":
            fault, body = None, bytes([body[0] ^ 1]) + body[1:]
            # SeaweedFS ignores this header, so answer as AWS does.
            claimed = base64.b64decode(self.headers.get("x-amz-checksum-crc32", ""))
            if claimed and int.from_bytes(claimed) != zlib.crc32(body):
                fault, code = 400, "BadDigest"
        if fault == "silence":
            self.server.closing.wait()
        if fault in ("reset", "silence"):
            self._reset()
        elif isinstance(fault, int):
            self._reply(fault, [], f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode())
        else:
            status, headers, reply = self._forward(body)
            if fault != "lost reply":
                self._reply(status, headers, reply, sent=len(reply) // 2 if fault == "cut short" else None)
            if fault:
                self._reset()

    do_GET = do_PUT = do_POST = do_DELETE = _serve

    def _forward(self, body):
        upstream = self.server.upstream
        with contextlib.closing(http.client.HTTPConnection(upstream.hostname, upstream.port)) as connection:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    def _reply(self, status, headers, body, sent=None):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:sent])

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *_):
        pass
