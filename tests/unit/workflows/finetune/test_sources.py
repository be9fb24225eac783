"""The data that ``finetune`` reads."""

import itertools
import json

import pytest
from PIL import Image

from torchparity.common.errors import UsageError
from torchparity.workflows.finetune import problem, sources
from torchparity.workflows.finetune.metrics import IGNORED
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, TEXT, Schedule, Setup

ROWS = [(f"café number {n}, {'good' if n % 2 else 'bad'}", n % 2) for n in range(20)]
CSV = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in ROWS)
EXCEL = CSV.replace("text,label", "Text;Label").replace('",', '";').replace("\n", "\r\n")
JSONL = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)


def setup(dataset, task=TEXT, **more):
    return Setup(task, "small", str(dataset), Schedule(4, 3, 0.01, seq_len=8), **more)


def contents(examples):
    return [(*examples.input(index), int(label)) for index, label in enumerate(examples.labels)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.csv", CSV.encode()),
        ("excel.CSV", EXCEL.encode("utf-8-sig")),
        ("titled.csv", ("Reviews\n\n# exported\n" + CSV.replace(",1\n", ",1.0\n")).encode()),
        ("unicode.txt", CSV.replace("text,", "text\t").replace('",', '"\t').encode("utf-16")),
        ("lines.jsonl", ("# note\n\n" + JSONL.replace("\n", "\r\n") + "// end").encode("utf-8-sig")),
        ("list.json", json.dumps([{"Text": text, "Label": label} for text, label in ROWS], indent=2).encode()),
    ],
)  # fmt: skip
def test_files_as_people_save_them_read_alike(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert contents(sources.load(setup(tmp_path / name)).train) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV.replace("label", "mood"), "no label column; its columns are 'text', 'mood'. Name it with"),
        ("a.csv", CSV.replace("text", "body,id"), "name the model's input with --text-column"),
        ("a.csv", CSV.replace("label", "label,label"), "two columns are called 'label'"),
        ("a.csv", CSV + "no, quotes,1\n", "line 22: more cells"),
        ("a.csv", CSV + "unlabelled,\n", "line 22: the label is empty"),
        ("a.csv", CSV.replace(",1\n", ",0\n"), "one class only"),
        ("a.csv", "text,label\n" + "".join(f"a,{n}\n" for n in range(20)), "too many for classes"),
        ("a.csv", "text,label\na,0\nb,1\n", "2 example"),
        ("a.csv", "", "has no examples"),
        ("a.jsonl", JSONL + '{"text": "cut', "line 21 is not JSON"),
        ("a.jsonl", JSONL + '{"label": 1}', "line 21: 'text' is empty"),
        ("a.jsonl", JSONL + '{"text": "a", "label": [1]}', "must be one value"),
        ("a.jsonl", '"a"', "no label column"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
)  # fmt: skip
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=message):
        problem.load(setup(tmp_path / name))


def test_columns_can_be_named_and_rows_taken_for_comments_are_counted(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("a,b,mood\nx,y,1\n# a note, on it\n#hashtag,z,0\n")
    corpus = sources.load(setup(path, text_columns=("b", "a"), label_column="Mood"))
    assert contents(corpus.train) == [("y", "x", 1), ("z", "#hashtag", 0)]
    assert "left out 1 row(s) as titles or comments, from line 3" in corpus.notes[0]
    with pytest.raises(UsageError, match=r"no column 'mod'.*Did you mean 'mood'"):
        sources.load(setup(path, text_columns=("a",), label_column="mod"))


def test_a_folders_own_split_is_used_and_the_last_batch_is_filled_up(tmp_path):
    (tmp_path / "train.csv").write_text(CSV, encoding="utf-8")
    (tmp_path / "Dev.jsonl").write_text("".join(JSONL.splitlines(keepends=True)[:4]))
    loaded = problem.load(setup(tmp_path))
    inputs, labels = loaded.held_out.batch([3, 4, 5])
    assert (loaded.train.size, loaded.held_out.size, inputs["input_ids"].shape) == (20, 4, (3, 8))
    assert (labels == IGNORED).tolist() == [False, True, True]
    assert loaded.chance["accuracy"] == 0.5


def test_examples_that_are_held_out_are_not_trained_on(tmp_path):
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        (tmp_path / str(label) / f"{number}.txt").write_text(text, encoding="utf-8")
    train, held_out, classes = sources.load(setup(tmp_path)).labelled_splits("")
    assert (len(held_out), classes) == (4, ["0", "1"])
    assert sorted(contents(train) + contents(held_out)) == sorted(ROWS)


def test_a_language_models_labels_are_the_next_tokens(tmp_path):
    (tmp_path / "book.txt").write_text("abcdefghijklmnopqrstuvwxyz\n" * 10)
    inputs, labels = problem.load(setup(tmp_path / "book.txt", LANGUAGE)).train.batch([1])
    assert (bytes(inputs["input_ids"][0].tolist()), bytes(labels[0].tolist())) == (b"ijklmnop", b"jklmnopq")
    (tmp_path / "book.txt").write_text("too short")
    with pytest.raises(UsageError, match="too little text"):
        problem.load(setup(tmp_path, LANGUAGE))


def test_images_come_from_class_folders_or_a_table(tmp_path):
    names = [f"{'cat' if number % 2 else 'dog'}/{number}.png" for number in range(12)]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGBA", (9, 14)).save(tmp_path / name)
    (tmp_path / "list.csv").write_text("image,label\n" + "".join(f"{name},{name[:3]}\n" for name in names))
    for source in (tmp_path, tmp_path / "list.csv"):
        loaded = problem.load(setup(source, IMAGES))
        assert (loaded.classes, loaded.train.batch([0])[0]["pixel_values"].shape) == (2, (1, 3, 32, 32))
    (tmp_path / names[3]).write_text("no image")
    with pytest.raises(UsageError, match=r"cannot read the image .*3\.png"):
        problem.load(setup(tmp_path, IMAGES))


def test_splits_laid_out_as_on_the_hub_load_through_datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    text = datasets.Value("string")
    features = datasets.Features(sentence1=text, sentence2=text, label=datasets.ClassLabel(names=["no", "yes"]))
    for split, labels in (("train", [0, 1] * 6), ("validation", [1, 0, -1]), ("test", [-1])):
        columns = {"sentence1": [split] * len(labels), "sentence2": ["b"] * len(labels), "label": labels}
        datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "glue" / f"{split}-00000-of-00001.parquet")
    assert contents(sources.load(setup(tmp_path / "glue")).held_out) == [("validation", "b", 1), ("validation", "b", 0)]
    with pytest.raises(UsageError, match=r"cannot load the data set owner/absent: .* python-docs, which needs no"):
        sources.load(setup("owner/absent"))


@pytest.mark.parametrize(
    ("name", "data", "wanted"),
    [
        (
            "a.csv",
            b'text,label\n#1 film,1\n"# of acts: 3",0\n# good,1\ndull,0\n# note\n',
            ["#1 film", "# of acts: 3", "# good", "dull"],
        ),
        ("a.csv", b'text,label\n"one, two\n# three, ""four""",1\n\'-ish,0\n', ['one, two\n# three, "four"', "'-ish"]),
        ("a.tsv", b'text\tlabel\n"great film\t1\ndull\t0\n5 inch"\t1\n', ['"great film', "dull", '5 inch"']),
        ("a.tsv", b'label\ttext\n1\t"Up" is good\n0\t"dull\n', ['"Up" is good', '"dull']),
        ("a.tsv", b'text\tlabel\n"a ""b""\nc"\t1\nd\t0\n', ['a "b"\nc', "d"]),
    ],
)
def test_every_text_is_read_as_it_was_written(tmp_path, name, data, wanted):
    (tmp_path / name).write_bytes(data)
    assert contents(sources.load(setup(tmp_path / name)).train) == list(
        zip(wanted, itertools.cycle([1, 0]), strict=False)
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('"slow, boring",\n', "line 22: the label is empty"),
        ('"slow, boring"\n', "line 22: the whole row is in quotes"),
        ('"great,1\ndull,0\n', "line 22: a cell begins with a quote that is not closed"),
        ('"great,1\nhe said "no",0\n', "line 22: a cell begins with a quote that is not closed"),
    ],
)
def test_a_row_never_takes_another_text_for_its_label(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text(CSV + rows, encoding="utf-8")
    with pytest.raises(UsageError, match=message):
        sources.load(setup(tmp_path / "a.csv"))


def test_a_code_page_is_refused_until_it_is_named(tmp_path):
    (tmp_path / "train.csv").write_text(CSV, encoding="cp1252")
    (tmp_path / "test.csv").write_text(CSV, encoding="utf-8")
    with pytest.raises(UsageError, match=r"train\.csv, line 2 is not text in utf-8.* --encoding "):
        sources.load(setup(tmp_path))
    corpus = sources.load(setup(tmp_path, encoding="cp1252"))
    assert contents(corpus.train) == contents(corpus.held_out) == ROWS


def test_files_that_are_left_out_are_counted(tmp_path):
    (tmp_path / "cat").mkdir()
    for name in ("cat/a.png", "loose.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "cat/b.heic").touch()
    assert sources.load(setup(tmp_path, IMAGES)).notes[0].startswith("2 file(s) of another kind or in no class's")
