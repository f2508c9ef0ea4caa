import pytest

from tests.support import tiny
from tests.tasks.generation.jobs import Jobs


@pytest.fixture(scope="session")
def sd_model(tmp_path_factory):
    return tiny.save_sd(tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="session")
def ddpm_model(tmp_path_factory):
    return tiny.save_ddpm(tmp_path_factory.mktemp("ddpm"))


@pytest.fixture
def sd_jobs(tmp_path, sd_model):
    return Jobs(tmp_path, model=sd_model, prompts=["a fox", "a wolf", "an owl"], batch_size=2)


@pytest.fixture
def ddpm_jobs(tmp_path, ddpm_model):
    return Jobs(tmp_path, model=ddpm_model, count=5, batch_size=2)
