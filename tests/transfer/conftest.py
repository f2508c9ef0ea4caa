import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfFileSystem, constants

from tests.transfer import hub as stand_in

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def sample(tmp_path):
    """A copy of one of the sample folders."""
    return lambda name: Path(shutil.copytree(SAMPLES / name, tmp_path / name))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the real client at a stand-in, with a token that is good only there."""
    with stand_in.serving() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", stand_in.TOKEN)
        HfFileSystem.clear_instance_cache()
        yield server
        HfFileSystem.clear_instance_cache()
