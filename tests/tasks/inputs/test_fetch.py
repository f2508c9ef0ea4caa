import functools
import http.server
import os
import threading
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import BadInput, StoreUnavailable
from stepsafe.tasks.inputs.fetch import local_copy, open_source, read_file


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder. `/503` answers with that status, and `/cut` sends less than it promises."""

    def send_head(self):
        if self.path[1:].isdigit():
            return self.send_error(int(self.path[1:]))
        if self.path != "/cut":
            return super().send_head()
        self.send_response(200)
        self.send_header("Content-Length", "100")
        return self.end_headers()


@pytest.fixture
def web(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_file_is_read_whole_or_refused_for_its_size(web, tmp_path):
    (tmp_path / "a::b").write_bytes(data := os.urandom(3 << 20))
    (tmp_path / "big").write_bytes(data)
    for location in (f"{web}/big", f"{tmp_path}/a::b"):
        assert read_file(location, len(data)) == data
        with pytest.raises(BadInput, match="larger than the 2 MiB"):
            read_file(location, 2 << 20)


@pytest.mark.parametrize("fetch", [functools.partial(read_file, largest=1000), local_copy])
def test_an_outage_is_not_a_missing_file(fetch, web):
    for path in ("503", "429", "cut"):
        with pytest.raises(StoreUnavailable):
            fetch(f"{web}/{path}")
    for status in ("404", "403"):
        with pytest.raises(BadInput, match=f"{status}, message"):
            fetch(f"{web}/{status}")


def test_an_import_tells_an_outage_from_a_missing_file(web, tmp_path):
    with pytest.raises(StoreUnavailable):
        open_source(f"{web}/503", tmp_path)
    with pytest.raises(BadInput, match="Found nothing"):
        open_source(f"{web}/404", tmp_path)


def test_a_model_on_a_web_server(web, tmp_path):
    open_files(tmp_path).publish("model/unet/weights.bin", b"one")
    assert contents(local_copy(f"{web}/model/")) == {"unet/weights.bin": b"one"}
    assert Path(local_copy(f"{web}/model/unet/weights.bin")).read_bytes() == b"one"
    open_files(tmp_path).publish("model/unet/weights.bin", b"three")
    assert Path(local_copy(f"{web}/model/unet/weights.bin")).read_bytes() == b"three"


def test_a_model_is_fetched_once_for_each_version_and_never_in_part(tmp_path, monkeypatch):
    url, files = f"memory://{tmp_path.name}/model", {"index.json": b"{}", "unet/weights.bin": b"one"}
    for name, data in files.items():
        open_files(url).publish(name, data)
    fetched, get_file = [], MemoryFileSystem.get_file

    def failing_once(self, path, target):
        fetched.append(path.rpartition("/")[2])
        if len(fetched) == 2:
            Path(target).write_bytes(b"o")
            raise ConnectionResetError
        get_file(self, path, target)

    monkeypatch.setattr(MemoryFileSystem, "get_file", failing_once)
    with pytest.raises(StoreUnavailable):
        local_copy(url)
    assert contents(local_copy(url)) == contents(local_copy(url)) == files
    assert fetched == ["index.json", "weights.bin", "weights.bin"]
    open_files(url).publish("unet/weights.bin", b"two")
    assert contents(local_copy(url))["unet/weights.bin"] == b"two"
