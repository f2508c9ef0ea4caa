"""The package as users install it, away from this checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.command import ROOT

pytestmark = pytest.mark.e2e
FOLDERS = ("deployments", "flows", "storage", "tasks")


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, without the links, as some archives are."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from an sdist, so that both are tested."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_under_one_name(repository, wheel):
    tracked = run("git", "ls-files", "stepsafe", *FOLDERS, cwd=repository).splitlines()
    expected = {f"stepsafe/{name.removeprefix('stepsafe/')}" for name in tracked if name.endswith((".py", ".typed"))}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert expected <= packed
    assert {name.partition("/")[0] for name in packed} == {"stepsafe"}


def install(requirement, environment):
    """Install into a new virtual environment, and return its site-packages folder."""
    venv.create(environment, symlinks=True)
    # The dependencies are borrowed. Their folder's own .pth files are not read, so the checkout is out of sight.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(environment / "bin/python", "-m", "pip", "install", *options, requirement, cwd=environment)
    return packages


def test_an_install_from_git_has_the_files_of_the_wheel(repository, wheel, tmp_path):
    packages, archive = install(f"git+{repository.as_uri()}", tmp_path), zipfile.ZipFile(wheel)
    installed = {str(path.relative_to(packages)): path for path in packages.glob("stepsafe/**/*") if path.is_file()}
    expected = {name: archive.read(name) for name in archive.namelist() if name.startswith("stepsafe/")}
    assert {name: path.read_bytes() for name, path in installed.items()} == expected
    assert "drill" in run(tmp_path / "bin/stepsafe", "--help", cwd=tmp_path)


def test_installed_it_runs_the_example_beside_a_users_own_flows_and_tasks(wheel, tmp_path):
    environment = tmp_path / "environment"
    install(wheel, environment)
    python = environment / "bin/python"

    project = tmp_path / "project"
    for folder in FOLDERS:
        (project / folder).mkdir(parents=True)
        (project / folder / "__init__.py").write_text("raise SystemExit('the user\\'s own package was imported')")
    shutil.copy(ROOT / "examples/generate-cifar.yaml", project)
    inside = {"cwd": project, "env": {**os.environ, "PYTHONPATH": str(project)}}
    assert Path(run(python, "-c", "import stepsafe.flows as f; print(f.__file__)", **inside)).is_relative_to(
        environment
    )
    shorter = ["--set", "steps=3", "--set", "count=2"]
    run(environment / "bin/stepsafe", "run", "generate-cifar.yaml", *shorter, **inside)
    assert sorted(path.name for path in project.glob("runs/cifar/outputs/*.png")) == ["00000.png", "00001.png"]
