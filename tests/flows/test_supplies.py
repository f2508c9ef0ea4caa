from types import SimpleNamespace

import botocore.session
import pytest

from stepsafe.flows.report import verbatim
from stepsafe.flows.supplies import ship, store_credentials
from stepsafe.storage.errors import BadInput, JobFailed
from tests.support import s3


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


def variables_of(**data):
    client = SimpleNamespace(read_block_document_by_name=lambda *_, **__: SimpleNamespace(data=data))
    return store_credentials(client, "aws-credentials/mine")


def test_a_blocks_profile_wins_over_the_pool_workers_keys(tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text("[theirs]\naws_access_key_id=profile\naws_secret_access_key=dummy\n")
    worker = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"), **s3.environment("http://127.0.0.1:9")}
    for name, value in (worker | variables_of(profile_name="theirs", aws_client_parameters={"verify": "ca"})).items():
        monkeypatch.setenv(name, value)
    session = botocore.session.Session()
    assert (session.get_credentials().access_key, session.get_config_variable("ca_bundle")) == ("profile", "ca")


@pytest.mark.parametrize(
    "field", [{"assume_role_arn": "arn:aws:iam::1:role/x"}, {"aws_client_parameters": {"verify": False}}]
)
def test_a_block_that_cannot_be_followed_is_refused(field):
    with pytest.raises(BadInput, match=r"assume_role_arn|`verify`"):
        variables_of(aws_access_key_id="key", **field)
