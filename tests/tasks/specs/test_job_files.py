import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.tasks.specs.job_file import MAX_BYTES, Malformed, load_job, parse_yaml, read_document
from stepsafe.tasks.specs.templates import job_schema, job_template
from tests.support.command import ROOT, invoke

YAML = """\
kind: train
name: café
recipe: diffusion
parameters:
  data: mes données
  learning_rate: 2e-3
budget: {max_time: 90 min, stop_at: 07:00}
resources:
  device: CUDA:0
"""
TOML = """\
kind = "train"
name = "café"
recipe = "diffusion"
[parameters]
data = "mes données"
learning_rate = 2e-3
[budget]
max_time = "1h30m"
stop_at = 07:00:00
[resources]
device = "cuda:0"
"""
JSON = """{
\t"kind": "train", "name": "café", "recipe": "diffusion", "$schema": "stepsafe.schema.json",
\t"parameters": {"data": "mes données", "learning_rate": 0.002},
\t"budget": {"max_time": 5400, "stop_at": "7am"},
\t"resources": {"device": "cuda:0"}
}"""
GENERATE = "kind: generate\nname: x\nmodel: org/model\n"


@pytest.fixture
def load(tmp_path):
    def load(text, suffix=".yaml", **options):
        path = tmp_path / f"job{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(path, **options)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("text", "suffix"), [(YAML, ".yml"), (TOML, ".TOML"), (JSON, ".json")], ids=["y", "t", "j"])
def test_every_way_of_saving_a_job_gives_the_same_one(load, tmp_path, text, suffix, newline, encoding):
    job = load(text.replace("\n", newline).encode(encoding), suffix)
    assert (job.name, job.resources.device) == ("café", "cuda:0")
    assert (job.budget.max_time, job.budget.stop_at) == (5400, "07:00")
    assert job.parameters["learning_rate"] == 0.002
    assert job.parameters["data"] == str(tmp_path / "mes données")


def test_yaml_keeps_text_as_text(load):
    job = load("kind: generate\nname: 007\nmodel: org/model\nprompts: [no, 2026-01-02, on]\nseed: 010\ncheckpoint:\n")
    assert (job.name, job.prompts, job.seed) == ("007", ["no", "2026-01-02", "on"], 10)


@pytest.mark.parametrize("name", ["लोमड़ी", "สุนัขจิ้งจอก", "நரி", "ثَعْلَب", "روباه\u200cها"])  # noqa: RUF001
def test_a_name_may_have_combining_marks(load, name):
    assert load(job_template("generate", name, "schema.json").replace("scheduler: D", "# D")).name == name
    with pytest.raises(BadInput, match="cannot name a folder"):
        load(GENERATE.replace("name: x", f"name: \u093f{name}") + "count: 1")


def test_a_job_that_began_with_its_file_garbled_goes_on_so(load, tmp_path, caplog):
    text = GENERATE + f"store: {tmp_path}\ncount: 1\narguments:\n  prompt: белый медведь на льдине"
    garbled = load(text.encode("cp1251").decode("cp1252"))
    assert load(text.encode("cp1251")) == load(text) != garbled
    Job(garbled.url).identify("generate", garbled.definition())
    assert "reads differently" not in caplog.text
    assert load(text.encode("cp1251")) == garbled
    assert "reads differently" in caplog.text
    assert load(f"{text} днём".encode("cp1251")) == load(f"{text} днём")


def test_a_parameter_that_release_0_1_lacked_defines_a_job_only_when_set(load):
    assert "repeats" not in load(YAML).definition()["parameters"]
    assert load(YAML, overrides=["parameters.repeats=folder_names"]).definition()["parameters"]["repeats"]


def test_anchors_and_merges():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}").value["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (GENERATE + "count: 1\nsetps: 3", ".yaml", 'line 5: setps: unknown key. Did you mean "steps"?'),
        (YAML.replace("learning_rate", "learningrate"), ".yaml", "line 6: parameters.learningrate: unknown key. Did"),
        (TOML.replace("max_time", "maxtime"), ".toml", "line 8: budget.maxtime: unknown key"),
        (JSON.replace("7am", "25:00"), ".json", 'line 4: budget.stop_at: "25:00" is not a time of day'),
        (YAML.replace("90 min", "90 parsecs"), ".yaml", 'line 7: budget.max_time: "90 parsecs" is not a duration'),
        (YAML.replace("CUDA:0", "gpu"), ".yaml", 'line 9: resources.device: "gpu" is not a device'),
        (YAML.replace("café", "../x"), ".yaml", 'line 2: name: "../x" cannot name a folder'),
        (YAML.replace("  data: mes données\n", ""), ".yaml", "line 4: parameters.data: this key is required"),
        (GENERATE + "count: true", ".yaml", "line 4: count: a number is needed here, not true"),
        (GENERATE + "count: 0", ".yaml", "line 4: count: should be greater than 0 (got 0)"),
        (GENERATE + "count: 1\nname: y", ".yaml", 'line 5: duplicate key "name", first given on line 2'),
        (TOML + 'device = "cpu"', ".toml", "line 12: not valid TOML (duplicate key)"),
        (JSON.replace('"budget"', '"name"'), ".json", 'line 4: duplicate key "name"'),
        (JSON.replace("}\n}", "},\n}"), ".json", "line 6: not valid JSON"),
        (YAML.replace("  device", "\tdevice"), ".yaml", "Use spaces, not tabs"),
        (GENERATE + 'prompts: ["a fox]\nsteps: 2\n', ".yaml", "line 4: not valid YAML"),
        (GENERATE + "count: !!python/name:os.getpid ''", ".yaml", "line 4: the YAML tag"),
        (YAML.replace("name: ", "name:\xa0"), ".yaml", "Line 2 has a no-break space"),
        ("kind: genrate", ".yaml", 'line 1: kind must be "generate", "train" or "command". Did you mean "generate"?'),
        ("", ".yaml", "a job file holds keys and values"),
        (b"\x89PNG\r\n\x1a\n\0", ".yaml", "this is not text"),
        ("#" * (MAX_BYTES + 1), ".yaml", "may hold 256 KB"),
        ("a: " + "[" * 100_000, ".yaml", "nested more than 32"),
        ("[" * 100_000, ".json", "nested more than 32"),
        ("a = " + "[" * 100_000, ".toml", "nested more than 32"),
        ("a: &a [*a]", ".yaml", "nested more than 32"),
        ("0: &0 x\n" + "".join(f"{i + 1}: &{i + 1} [{f'*{i}, ' * 9}]\n" for i in range(9)), ".yaml", "100,000 values"),
        (f"a: &a {'x' * 50_000}\nb: [{'*a,' * 300}]", ".yaml", "10,000,000 characters"),
        (f"a: &a {{? {'x' * 50_000} : 1}}\nb: [{'{<<: *a},' * 300}]", ".yaml", "10,000,000 characters"),
        ("a: &a {x: 1}\nb:\n  <<: *a\n  y: 1\n  y: 2", ".yaml", 'line 5: duplicate key "y"'),
        ("x = 1\n" + "a." * 2000 + "a = 1", ".toml", "line 2: values are nested"),
        ("[[ " + "'a' . \"b\"." * 1000 + "a ]]", ".toml", "line 1: values are nested"),
        ("%YAML 1.9\n---\na: 1", ".yaml", "not valid YAML"),
        (r'a: "\UFFFFFFF0"', ".yaml", "not valid YAML"),
        (r'{"a": "\ud83d"}', ".json", "half of a character"),
        ("a: 0x" + "f" * 5000, ".yaml", "too many digits"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_mistake_gets_one_message_that_names_its_line(load, text, suffix, message):
    with pytest.raises(BadInput, match=re.escape(message)) as refusal:
        load(text, suffix)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "store: s3://key:hunter2@bucket/runs",
        "store: s3://key:hun/ter2@bucket/runs",
        "arguments: {image: 'https://example.com/a.png?sig=hunter2'}",
    ],
)
def test_a_password_is_refused_and_not_repeated(load, line):
    with pytest.raises(BadInput, match=r"line 5.*password or token") as refusal:
        load(f"{GENERATE}count: 1\n{line}")
    assert "ter2" not in str(refusal.value)


def test_the_store_is_the_option_then_the_file_then_the_environment_then_runs(load, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", "/home/me")
    assert load(YAML).url == f"{here}/runs/café"
    monkeypatch.setenv("STEPSAFE_STORE", "~/all")
    assert load(YAML).url == "/home/me/all/café"
    assert load(YAML + "store: beside").url == f"{tmp_path}/beside/café"
    assert load(YAML + "store: beside", store="given").url == f"{here}/given/café"
    assert load(YAML, store="S3://bucket/runs/").url == "s3://bucket/runs/café"


def test_set_changes_one_key(load):
    changes = ["count=3", "checkpoint.every_steps=2", "arguments.prompt=a fox: #1", "arguments.size=[1, 2e-3]"]
    job = load(GENERATE + "count: 1\narguments: {eta: 1}", overrides=changes)
    assert (job.count, job.checkpoint.every_steps) == (3, 2)
    assert job.arguments == {"eta": 1, "prompt": "a fox: #1", "size": [1, 0.002]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("count", "--set takes KEY=VALUE"),
        ("count=many", "--set: count: should be a valid integer (got many)"),
        ("count.a=1", "count has no keys under it"),
        ("budgt.max_steps=1", '--set: budgt: unknown key. Did you mean "budget"?'),
    ],
)
def test_a_bad_set_is_not_blamed_on_the_file(load, change, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load(GENERATE + "count: 1", overrides=[change])


@given(st.text(alphabet=list("ab1 \n\t:-?[]{},#&*!|>'\"%@<=.\\\x01"), max_size=30))
def test_no_text_crashes_the_yaml_reader(text):
    try:
        json.dumps(parse_yaml(text).value)
    except Malformed as error:
        assert str(error)  # noqa: PT017  (either outcome is right)


@pytest.mark.parametrize("kind", ["generate", "train"])
def test_init_writes_a_job_whose_comments_are_true(kind, tmp_path):
    path = tmp_path / "my job.yaml"
    assert invoke("init", kind, path).returncode == 0
    job = load_job(path)
    assert job.name == "my-job"
    schema = json.loads((tmp_path / "stepsafe.schema.json").read_text())
    jsonschema.validate(read_document(path).value, schema)

    path.write_text(re.sub(r"(?m)^( *)# (\w+: \S+)$", r"\1\2", path.read_text()))
    assert "retries" in read_document(path).value
    assert load_job(path).model_dump() == job.model_dump()
    assert invoke("init", kind, path).returncode == 2


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_the_schema_accepts_the_examples_and_no_unknown_key(path):
    job = read_document(path).value
    jsonschema.validate(job, job_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**job, "setps": 1}, job_schema())


def test_plan_names_a_missing_data_folder(tmp_path):
    (tmp_path / "job.yaml").write_text(YAML)
    result = invoke("plan", tmp_path / "job.yaml", "--store", tmp_path / "runs")
    assert (result.returncode, f"no folder of images at {tmp_path}/mes données" in result.stderr) == (2, True)
    (tmp_path / "mes données").mkdir()
    assert "tasks: prepare, train, sample, export\n" in invoke("plan", tmp_path / "job.yaml").stdout


def test_plan_lists_items_and_writes_nothing(tmp_path):
    result = invoke("plan", ROOT / "examples/generate-cifar.yaml", "--store", tmp_path, "--set", "seed=5", "--json")
    assert [(item["index"], item["seed"]) for item in result.json()["items"]] == [(i, 5 + i) for i in range(8)]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("page", ["job-files.md", "nightly.md"])
def test_the_docs_job_files_load(load, page):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert load(text).url.startswith("s3://bucket/runs/")
