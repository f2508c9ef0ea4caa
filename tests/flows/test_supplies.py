import pytest

from stepsafe.flows.report import verbatim
from stepsafe.flows.supplies import ship
from stepsafe.storage.errors import BadInput, JobFailed


@pytest.fixture
def recipe(tmp_path):
    sources = {
        "train.py": "import torch\ndef train(run):\n    from models.unet import build",
        "models/unet.py": "import layers",
        "layers.py": "",
        "keys.py": "imported by nothing",
    }
    for name, source in sources.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(source)
    return tmp_path / "project/train.py"


def test_a_recipe_travels_with_what_it_imports_and_nothing_else(recipe, tmp_path):
    copy = ship(recipe, str(tmp_path / "store")).unpack(tmp_path / "worker")
    assert copy.read_bytes() == recipe.read_bytes()
    assert sorted(path.name for path in copy.parent.rglob("*.py")) == ["layers.py", "train.py", "unet.py"]


def test_the_hash_follows_the_sources_alone(recipe, tmp_path):
    first = ship(recipe, str(tmp_path / "store"))
    recipe.touch()
    assert ship(recipe, str(tmp_path / "store")) == first
    recipe.with_name("layers.py").write_text("width = 2")
    assert ship(recipe, str(tmp_path / "store")) != first


def test_code_that_changed_in_the_store_is_not_unpacked(recipe, tmp_path):
    shipped = ship(recipe, str(tmp_path / "store"))
    (stored,) = (tmp_path / "store").rglob("*.zip")
    stored.write_bytes(stored.read_bytes().replace(b"torch", b"other"))
    with pytest.raises(JobFailed, match="was not run"):
        shipped.unpack(tmp_path / "worker")
    assert not (tmp_path / "worker").exists()


def test_a_syntax_error_is_found_before_deploying(recipe, tmp_path):
    recipe.with_name("layers.py").write_text("\ndef broken(")
    with pytest.raises(BadInput, match=r"layers\.py, line 2"):
        ship(recipe, str(tmp_path / "store"))


def test_users_text_stays_text_in_a_report():
    from markdown_it import MarkdownIt

    text = "``x` <img src=a> [a](b)\n\n# *c* `"
    (span,) = MarkdownIt().parse(verbatim(text))[1].children
    assert (span.type, span.content) == ("code_inline", " ".join(text.splitlines()))
