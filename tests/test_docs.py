"""The manual as a whole. Each feature's own tests run the examples of its page."""

import re
import shlex

import pytest

import stepsafe
from stepsafe.cli import build_app
from tests.support.command import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_named_source_files_exist(page):
    for target in re.findall(r"\]\(((?!https?:)[^)\s]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target
    for path in re.findall(
        r"`((?:stepsafe|deployments|flows|tasks|storage|tests|examples)/[\w./-]+)`", page.read_text()
    ):
        assert (ROOT / path).exists(), path


@each_page
def test_the_commands_shown_are_accepted(page):
    app = build_app()
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("stepsafe "):
            app.parse_args(shlex.split(line, comments=True)[1:], exit_on_error=False)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_command_option_and_public_name():
    app = build_app()
    for command in (name for name in app if not name.startswith("-")):
        (row,) = re.findall(rf"^\| `{command}[ `].*", REFERENCE.partition("| Exit status")[0], re.MULTILINE)
        options = {each.name for each in app[command].assemble_argument_collection() if each.name.startswith("--")}
        assert set(re.findall(r"`(--[a-z-]+)`", row)) == options - {"--json"}, command
    assert [name for name in stepsafe.__all__ if f"`stepsafe.{name}`" not in REFERENCE] == []


@pytest.mark.parametrize("page", ["storage.md", pytest.param("drill.md", marks=pytest.mark.slow)])
def test_the_python_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (example,) = blocks(ROOT / "docs" / page, "python")
    assert "assert " in example
    exec(example, {})
