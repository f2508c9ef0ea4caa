import shutil
from pathlib import Path

import pytest

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def sample(tmp_path):
    """A copy of one of the sample folders."""
    return lambda name: Path(shutil.copytree(SAMPLES / name, tmp_path / name))
