"""Caption files as they are published."""

import csv
import io
import json
from pathlib import Path

import datasets
import pytest

import fidfleet
from fidfleet import BadInput
from making import pictures

CAPTIONS = ["A dog on a beach.", "Two cats, asleep; one black", '"OPEN" on a café\'s door', "7"]
ECHO = """import json
def load(checkpoint, device):
    def sample(batch):
        json.dump(batch.prompts, open("seen.json", "w"))
        return batch.noise(3, 8, 8).tanh()
    return sample
"""


def sheet(header, delimiter=",", cells=lambda i, caption: (i, caption)):
    text = io.StringIO()
    rows = [header, *(cells(i, caption) for i, caption in enumerate(CAPTIONS))]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def records(name):
    return [{"id": i, name: caption} for i, caption in enumerate(CAPTIONS)]


FILES = {
    "list.json": json.dumps(CAPTIONS),
    "records.json": json.dumps(records("text"), indent=2),
    "columns.json": json.dumps({"prompts": CAPTIONS, "version": 1}),
    "coco.json": json.dumps({"images": [{"id": 1}], "annotations": records("caption")}),
    "mjhq.json": json.dumps({f"k{9 - r['id']}": r | {"category": "x"} for r in records("prompt")}),
    "by_id.json": json.dumps({"b.png": CAPTIONS[:3], "a.png": CAPTIONS[3:]}),
    "pandas.json": json.dumps({"caption": dict(enumerate(CAPTIONS)), "id": {"0": 1}}),
    "metadata.jsonl": "\n".join(map(json.dumps, records("prompt"))) + "\n\n",
    "strings.jsonl": "\n".join(map(json.dumps, CAPTIONS)),
    "plain.csv": sheet(["case_number", "prompt"]),
    "one.CSV": sheet(["Caption"], cells=lambda i, caption: [caption]),
    "excel.csv": "\ufeffDrawBench;\r\n;\r\n" + sheet(["Nr", "Prompts"], ";") + ";\r\n",
    "parti.tsv": sheet(["Prompt", "Category"], "\t", lambda i, caption: (caption, "Animals")),
}


def seen(name, text=None, n=4, **options):
    if text is not None:
        Path(name).write_bytes(text.encode())
    Path("echo.py").write_text(ECHO)
    result = fidfleet.score(
        generator="echo:load", prompts=name, n=n, reference=pictures(9), **options
    )
    return json.loads(Path("seen.json").read_text()), result


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_captions_and_the_job_of_a_text_file(name):
    prompts, result = seen(name, FILES[name])
    assert prompts == CAPTIONS
    assert seen("plain.txt", "\n".join(CAPTIONS))[1].job == result.job


def test_a_parquet_table():
    datasets.Dataset.from_list(records("caption")).to_parquet("p.parquet")
    assert seen("p.parquet")[0] == CAPTIONS


@pytest.mark.parametrize("name", ["two.csv", "two.jsonl"])
def test_an_unclear_column_must_be_named(name):
    rows = [{"prompt": "x", "caption": caption} for caption in CAPTIONS]
    text = "\n".join(map(json.dumps, rows))
    if name.endswith("csv"):
        text = sheet(["prompt", "caption"], cells=lambda i, caption: ("x", caption))
    with pytest.raises(BadInput, match=r"prompt, caption.*--prompts-column"):
        seen(name, text)
    assert seen(name, prompts_column="caption")[0] == CAPTIONS
    with pytest.raises(BadInput, match="capton"):
        seen(name, prompts_column="capton")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "A dog, asleep\nA cat\n", r"no column called prompt.*\.txt"),
        ("a.csv", "id,prompt\n1,A dog, asleep\n", "line 2 has more cells"),
        ("a.csv", "id,prompt\n1,A dog\n2,\n", "line 3 has no text"),
        ("a.tsv", 'prompt\tid\n"A dog\t1\nA cat\t2\n', "not valid CSV"),
        ("a.json", FILES["metadata.jsonl"], r"not valid JSON.*\.jsonl"),
        ("a.json", '[{"prompt": "A dog"}, {"prompt": null}]', "entry 2 has no text"),
        ("a.json", '[{"description": "A dog"}]', "description.*--prompts-column"),
        ("a.jsonl", '"A dog"\n{"prompt": "A cat"', "line 2 is not valid JSON"),
        ("a.txt", FILES["records.json"], r"holds JSON.*\.json"),
        ("a.txt", FILES["metadata.jsonl"], r"holds JSON.*\.jsonl"),
        ("a.json", '{"name": "Bench", "data": ["A dog"]}', "name, data.*--prompts-column"),
        ("a.csv", "A dog\ntext\nA cat\n", "no column called"),
        ("a.tsv", 'prompt\tid\n"A dog\t1\nA pizza of 12"\t2\n', "joins several rows"),
        ("a.yaml", "prompts:\n- A dog", "is not read as prompts"),
        ("a.json", "[]", "no prompts"),
    ],
)
def test_what_is_unclear_is_refused(name, text, message):
    with pytest.raises(BadInput, match=message):
        seen(name, text)


def test_prompts_that_are_not_reached_or_never_read_are_pointed_out():
    _, result = seen("list.json", FILES["list.json"], n=3)
    assert "Only the first 3 of the 4 prompts were used." in result.notes
    unread = fidfleet.score(
        generator="scripted:load", prompts="list.json", classes=2, n=4, reference=pictures(9)
    )
    assert sum("had no effect" in note for note in unread.notes) == 2
    assert not any("had no effect" in note for note in result.notes)
