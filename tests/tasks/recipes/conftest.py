import functools

import pytest

from tests.tasks.recipes.helpers import save_base, write_images, write_photos


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a tiny "sd", "sdxl" or "flux" pipeline."""
    return functools.cache(lambda family: save_base(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))
