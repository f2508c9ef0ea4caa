import pytest
import torch

from tests.tasks.training.loops import result, train


@pytest.fixture(autouse=True)
def _threads_put_back():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def url(tmp_path):
    return tmp_path / "job"


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The result of `loops.train` with its defaults."""
    url, threads = tmp_path_factory.mktemp("undisturbed") / "job", torch.get_num_threads()
    train(url)
    torch.set_num_threads(threads)
    return result(url)
