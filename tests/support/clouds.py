"""A stand-in on loopback for each cloud's metadata service. It insists on the headers that the real one does."""

import contextlib
import http.server
import json
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    def _serve(self):
        self.server.requests.append(self.path)
        status, body = self._answer(self.command, self.path.partition("?")[0], self.headers, self.server)
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    do_GET = do_PUT = _serve

    @staticmethod
    def _answer(method, path, headers, cloud):
        if (method, path) == ("PUT", "/latest/api/token") and headers["X-aws-ec2-metadata-token-ttl-seconds"]:
            return 200, "token"
        if path == "/latest/meta-data/spot/instance-action" and headers["X-aws-ec2-metadata-token"] == "token":
            return (200, {"action": "terminate", "time": "2030-01-01T00:02:00Z"}) if cloud.warns else (404, "")
        if path == "/computeMetadata/v1/instance/preempted" and headers["Metadata-Flavor"] == "Google":
            return 200, "TRUE" if cloud.warns else "FALSE"
        if path == "/metadata/instance/compute/name" and headers["Metadata"] == "true":
            return 200, "gpu-1"
        if path == "/metadata/scheduledevents" and headers["Metadata"] == "true":
            events = [("Freeze", "gpu-1"), ("Preempt", "gpu-11"), *[("Preempt", "gpu-1")] * cloud.warns]
            return 200, {"Events": [{"EventType": kind, "Resources": [name]} for kind, name in events]}
        return 400, ""

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def metadata_service(monkeypatch):
    """Set its `warns` to give notice."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as cloud:
        cloud.warns, cloud.requests = False, []
        threading.Thread(target=cloud.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("STEPSAFE_NOTICE_URL", f"http://127.0.0.1:{cloud.server_port}")
        try:
            yield cloud
        finally:
            cloud.shutdown()
