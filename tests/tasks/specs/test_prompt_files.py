"""Prompt files as people save them give the same rows as a clean one, or a message that names the line."""

import csv
import io
import json
import math

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import BadInput
from stepsafe.tasks.specs import rows as prompt_files
from stepsafe.tasks.specs.rows import read_prompts

ROWS = [
    {"prompt": "a café, at dusk", "seed": 7, "guidance_scale": 7.5},
    {"prompt": 'a sign: "open"\nall night', "negative_prompt": "blur; noise"},
]
HEADER = "prompt,negative_prompt,seed,guidance_scale\n"
BODY = '"a café, at dusk",,7,7.5\n"a sign: ""open""\nall night",blur; noise,,\n'
CLEAN = HEADER + BODY
JSON_LINES = (
    '{"Prompt": "a café, at dusk", "seed": "7", "guidance_scale": 7.5, "negative_prompt": null}\n\n'
    '{"prompt": "a sign: \\"open\\"\\nall night", "negativePrompt": "blur; noise", "# id": 2}'
)


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(str(folder / name))


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


SAME = {
    "clean.csv": CLEAN,
    "list.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "lines.json": JSON_LINES,
    "rows.parquet": parquet(
        prompt=[row["prompt"] for row in ROWS],
        negative_prompt=[None, "blur; noise"],
        seed=[7.0, math.nan],
        guidance_scale=pyarrow.array([7.5, None], "float32"),
        thumbnail=[b"\0", b""],
        __index_level_0__=[4, 5],
    ),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-without-mark.csv": CLEAN.encode("utf-16-be"),
    "windows.CSV": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "headings.csv": " PROMPT , Negative Prompt,Seed ,Guidance-Scale\n" + BODY,
    "blank-rows.csv": f"\n{HEADER},,,\n\n{BODY} \n,,,\n",
    "title.csv": f"Prompts,,,\nExported,2 May\n\n{CLEAN}",
    "pasted.csv": f"```csv\n{CLEAN}```\n",
    "joined.csv": CLEAN.replace("7.5\n", f"7.5\n\ufeff{HEADER}"),
    "spreadsheet-numbers.csv": CLEAN.replace(",7,", ",7.0,"),
    "semicolons.csv": (
        "sep=;\nprompt;negative prompt;seed;guidance scale;\n"
        'a café, at dusk;;7;7,5;\n"a sign: ""open""\nall night";"blur; noise"\n'
    ),
    "pandas.csv": "," + HEADER + "0," + BODY.replace('\n"a sign', '\n1,"a sign'),
    "tabs.tsv": (
        "prompt\tnegative_prompt\tseed\tguidance_scale\t# note\n"
        'a café, at dusk\t\t7\t7.5\tfirst\n"a sign: ""open""\nall night"\tblur; noise\n'
    ),
    "rows.jsonl": JSON_LINES,
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows(name, tmp_path):
    rows = read(tmp_path, name, SAME[name])
    assert [{key: value for key, value in row.items() if key[0] != "#"} for row in rows] == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "\ufeff a fox, red \r\n\r\n#1 wolf\u2028pup"), ("a.csv", 'Prompt\na fox, red\n"#1 wolf\u2028pup"\n')],
)
def test_one_prompt_a_line_needs_no_quotes(name, content, tmp_path):
    assert read(tmp_path, name, content) == [{"prompt": "a fox, red"}, {"prompt": "#1 wolf\u2028pup"}]


OPTIONS = {
    "prompt": "an owl",
    "negative_prompt": "dark, dim",
    "seed": 3,
    "steps": 9,
    "width": 64,
    "guidance_scale": 2.5,
}


@pytest.mark.parametrize(
    ("line", "row"),
    [
        ("an owl --n dark, dim --w 64 --d 3 --l 2.5 --s 9", OPTIONS),
        ("--seed=3 --prompt 'an owl' --steps 9 --negative-prompt \"dark, dim\" --cfg_scale 2.5\t--width 64", OPTIONS),
        ('--prompt "#owl, \\"wise\\" --ar 2:3"', {"prompt": '#owl, "wise" --ar 2:3'}),
        ('an owl --n "dark" eyes', {"prompt": "an owl", "negative_prompt": '"dark" eyes'}),
        ("an owl -- asleep, half--blind, #2 --", {"prompt": "an owl -- asleep, half--blind, #2 --"}),
    ],
)
def test_options_and_comments_in_a_txt(line, row, tmp_path):
    assert read(tmp_path, "a.txt", f"# birds --w 1\n  ## owls\n#\n{line}\n") == [row]


def test_cells_become_arguments(tmp_path):
    content = 'prompt,height,guess_mode,sigmas,prompt_2,image,Steps\n007,512.0,TRUE,"[1, 0.5]",42,in/a.png,3\n'
    arguments = {
        "height": 512,
        "guess_mode": True,
        "sigmas": [1, 0.5],
        "prompt_2": "42",
        "image": f"{tmp_path}/in/a.png",
    }
    assert read(tmp_path, "a.csv", content) == [{"prompt": "007", "steps": 3, **arguments}]


def test_a_file_on_a_store_names_images_beside_it():
    open_files("memory://prompt-files").publish("a.csv", b"image,seed\n./cat.png,1\n")
    assert read_prompts("memory://prompt-files/a.csv") == [{"seed": 1, "image": "memory://prompt-files/cat.png"}]


AMBIGUOUS = [
    ("a.csv", "prompt,seed\na fox,1\na wolf, grey,2\n", 'line 3: "2" stands in a column with no heading'),
    ("a.csv", "prompt,seed\na wolf, grey\n", 'line 2: the seed is "grey"'),
    ("a.csv", "prompt,negative,seed\na wolf, grey,,\n", "line 2: .* 4 cells"),
    ("a.csv", 'prompt,seed\n"two\nlines",1\n"a wolf,2\nan owl,3\n', "line 4: a quote that opens here"),
    ("a.csv", "a fox,1\na wolf,2\n", 'line 1: there is no header with a "prompt" column'),
    ("a.csv", "title\nprompt,Prompt\na,b\n", "line 2: two columns give the prompt"),
    ("a.csv", "prompt,seed\n,1\n", "line 2: the prompt is empty"),
    ("a.csv", "prompt,seed\na fox,1.23457E+11\n", "line 2: the seed"),
    ("a.csv", "prompt;height\na fox;1.024\n", "line 2: .*thousands or a fraction"),
    ("a.csv", 'prompt,height\na fox,"1,024"\n', "line 2: .*thousands or a fraction"),
    ("a.csv", "prompt,strength\na fox,#DIV/0!\n", "line 2: .*Write a number"),
    ("a.csv", "prompt,seed\na fox,1\nTotal,1\n", "line 3: .*total"),
    ("a.csv", "prompt,generator\na fox,1\n", "line 2: generator cannot be passed"),
    ("a.csv", "prompt\n", "holds no prompts"),
    ("a.txt", b"a fox\nan \x81\x98 owl\n", "line 2: the text's encoding is mixed or unknown"),
    ("a.txt", "# x\na fox --ar 16:9", "line 2: --ar is none of the options"),
    ("a.txt", "a fox --w", "line 1: --w must give the width one value"),
    ("a.txt", "a fox --prompt an owl", "line 1: --prompt must give the prompt one value"),
    ("a.txt", "a fox --w wide", "line 1: width is"),
    ("a.txt", "--w 64", "line 1: the prompt is empty"),
    ("a.txt", "a fox\n#an owl", "line 2: this could be a comment or a prompt"),
    ("a.txt", "# a fox\n", "holds no prompts"),
    ("a.csv", 'prompt,sigmas\na fox,"[1, 0.5"', "line 2: .*as JSON"),
    ("a.txt", b"PK\x03\x04 a zip file, not text\0", "line 1: this is not text"),
    ("a.txt", "a\n" + "x" * 100_001, "line 2: a text may have 100,000 characters"),
    ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b",}\n', "line 2: not valid JSON"),
    ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*given twice"),
    ("a.jsonl", '{"prompt": "a"}\n{"seed": 1}\n', "line 2: this row has no prompt"),
    ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: .*half of a Unicode character"),
    ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 20 + "]" * 20 + "}", "line 1: values are nested"),
    ("a.jsonl", "[" * 100_000, "line 1: .*nested too deeply"),
]


@pytest.mark.parametrize(("name", "content", "message"), AMBIGUOUS, ids=range(len(AMBIGUOUS)))
def test_an_ambiguous_file_names_its_line(name, content, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, name, content)


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "MOST_ITEMS", 2)
    with pytest.raises(BadInput, match="line 3: a job may have 2 items"):
        read(tmp_path, "a.txt", "a\nb\nc\n")
    monkeypatch.setattr(prompt_files, "LARGEST_FILE", 3)
    with pytest.raises(BadInput, match="is larger than"):
        read(tmp_path, "a.txt", "a\nb\n")


PROMPTS = st.text(st.sampled_from("ab é,;\t|\"'\n#=1"), min_size=1).map(str.strip).filter(bool)


@given(st.lists(PROMPTS, min_size=1, max_size=4), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"]))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, prompts, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["seed", "prompt"], *enumerate(prompts)])
    rows = read(tmp_path_factory.getbasetemp(), "written.csv", text.getvalue().encode(encoding))
    assert rows == [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("a.csv", "ID,prompt\n007,a\n1e3,b\ntrue,c\n,d\n", ["007", "1e3", "true", None]),
        ("a.json", '["a", {"id": 7, "prompt": "b"}, {"id": "e\\u0301", "prompt": "c"},]', [None, "7", "é"]),
        ("a.parquet", parquet(id=[1.0, None], prompt=["a", "b"]), ["1", None]),
    ],
    ids=["csv", "json", "parquet"],
)
def test_an_id_stays_text(name, content, ids, tmp_path):
    assert [row.get("id") for row in read(tmp_path, name, content)] == ids


REFUSED_IDS_AND_FORMATS = {
    'line 4: the id "Fox" is used in line 2 too': ("a.csv", "id,prompt\nfox,a\nowl,b\nFox,c\n"),
    'line 2: the id "00000" is used in line 1': ("a.jsonl", '"a"\n{"id": "00000", "prompt": "b"}'),
    "line 3: the id '../a' cannot be a file name": ("a.json", '[\n"a",\n{"id": "../a", "prompt": "b"}]'),
    "line 1: the id 1.5 is neither": ("a.jsonl", '{"id": 1.5, "prompt": "b"}'),
    "line 2: not valid JSON": ("a.json", '["a",\n"b"'),
    "line 1: not valid JSON .nested too deeply": ("a.json", "[" * 100_000),
    "holds no prompts": ("a.json", " [ ]\n"),
    "row 2: the id 'a/b' cannot": ("a.parquet", parquet(id=["a", "a/b"], prompt=["a", "b"])),
    '"image" holds bytes': ("a.parquet", parquet(image=[{"bytes": b"x", "path": "a"}], prompt=["a"])),
    "cannot be read as Parquet": ("a.parquet", parquet(prompt=["a"])[:-9]),
}


@pytest.mark.parametrize("message", REFUSED_IDS_AND_FORMATS)
def test_bad_ids_and_formats_are_refused_with_their_place(message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, *REFUSED_IDS_AND_FORMATS[message])
