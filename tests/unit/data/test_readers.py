import json
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
from PIL import Image
from scipy.io import wavfile

from torchparity.common.errors import UsageError
from torchparity.data.readers import Source

ROWS = [("slow, boring café", "0"), ("#1 film", "1")]
CSV = 'text,label\n"slow, boring café",0\n#1 film,1\n'


def read(path, **options):
    return [(each.value, each.label and str(each.label)) for each in Source(path, **options).examples()]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV.encode()),
        ("a.CSV", b"\xef\xbb\xbf" + CSV.replace("\n", "\r\n\r\n").encode()),
        ("a.csv", "Reviews\nID;Text;Label\n# a comment\n7;slow, boring café;0\n8;#1 film;1".encode()),
        ("a.tsv", "text\tlabel\nslow, boring café\t0\n#1 film\t1\n".encode("utf-16")),
        (
            "a.jsonl",
            "\n\n".join(json.dumps({"Text": text, "label": label}) for text, label in ROWS).encode("utf-8-sig"),
        ),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_text_file_has_one_example_a_line(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("slow, boring café\r\n\r\n#1 film".encode(encoding))
    assert read(tmp_path / "a.txt") == [(text, None) for text, _ in ROWS]


def test_a_long_list_of_columns_says_that_it_is_cut(tmp_path):
    pyarrow.parquet.write_table(pa.table({f"f{number}": [1] for number in range(16)}), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=r"'f11' and 4 more; .* once for each column"):
        read(tmp_path / "a.parquet")


def test_columns_can_be_chosen_and_make_pairs(tmp_path):
    pyarrow.parquet.write_table(pa.table({"a": ["x"], "b": ["y"], "gold": [1]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", columns=["b", "A"], label_column="gold") == [(("y", "x"), "1")]
    with pytest.raises(UsageError, match="name the model's input with --column"):
        read(tmp_path / "a.parquet")


def test_arrays_are_read_row_by_row(tmp_path):
    arrays = {"x": np.arange(6.0).reshape(3, 2), "label": np.array([1, 2, 3])}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors")
    for name in ("a.npz", "a.safetensors"):
        assert [(value["x"].tolist(), label) for value, label in read(tmp_path / name)][2] == ([4, 5], "3")


def test_a_folder_holds_images_or_sounds_under_their_labels(tmp_path):
    (tmp_path / "cat").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "cat/a.PNG")
    wavfile.write(tmp_path / "b.wav", 8000, np.array([-32768, 16384], np.int16))
    (sound, _), (image, label) = read(tmp_path)
    assert (sound.samples.tolist(), sound.rate, image.mode, label) == ([-1, 0.5], 8000, "RGB", "cat")


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", b"text,label\nfine,1\n,0\n", "a.csv, line 3: 'text' is empty"),
        ("a.csv", b"text,label\nslow, boring,0\n", "a.csv, line 2: more cells"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "a.jsonl, line 2 is not JSON"),
        ("a.txt", b"fine\n" * 300_000 + b"caf\xe9\n", "a.txt, line 300001 is not text"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1 is a list of examples"),
        ("a.csv", b'input\n1\n"12,000"\n', "line 3: '12,000' may be 12 or 12000"),
        ("a.txt", b"\n", "has no examples"),
        ("a.txt", b"sentence\tlabel\nfine\t1\n", "line 1 looks like a header"),
        ("a.json", b'{"text": ["a", "b"], "label": [0, 1]}', "is one object with 'text', 'label'"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', "orient='records'"),
        ("a.npz", b"no zip", "cannot read"),
        ("a.parquet", b"no parquet", "cannot read"),
        ("a.xlsx", b"", "it takes .txt"),
        ("images/a.jpg", b"no image", "cannot read the image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_example_is_named(tmp_path, name, data, words):
    (tmp_path / "images").mkdir()
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=words):
        Source(tmp_path / name.partition("/")[0]).check()


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], dtype=object))
    with pytest.raises(UsageError, match="allow_pickle"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("text", "encoding", "likely"),
    [
        ("Příliš žluťoučký kůň úpěl ďábelské ódy", "cp1250", "windows-1250"),
        ("Очень хороший фильм, всем советую", "cp1251", "windows-1251"),
        ("这部电影很好看", "gbk", "gb18030"),
    ],
)
@pytest.mark.parametrize(("name", "form"), [("a.txt", "{}"), ("a.tsv", "text\n{}"), ("a.jsonl", '"{}"')])
def test_a_code_page_is_never_guessed(tmp_path, text, encoding, likely, name, form):
    path = tmp_path / name
    path.write_text(form.format(text), encoding=encoding)
    with pytest.raises(UsageError, match=f"line . is not text in utf-8.* --encoding {likely}"):
        read(path)
    assert read(path, encoding=likely) == [(text, None)]
    path.write_text(form.format(text), encoding="utf-8")
    assert read(path, encoding=encoding) == [(text, None)]


@pytest.mark.parametrize(
    ("text", "columns", "wanted"),
    [
        ("#,text\n1,a\n2,b\n", [], ["a", "b"]),
        ("# of votes,text\n1,a\n2,b\n", ["text"], ["a", "b"]),
        ("# columns: id, text\nid,text\n1,a\n", [], ["a"]),
        ("message,category\na,spam\nb,question\n", ["message"], ["a", "b"]),
        ("Title,,\n\nid,Text,text\n1,a,b\n", ["Text"], ["a"]),
        ("id,Text,text\n1,a,b\n", ["text"], ["b"]),
        ("text\n#tag\n'-ish\nquestion\n", [], ["#tag", "'-ish", "question"]),
        ('text,id\n"a, b" ,1\ntext,id\n"c\n\nd",2\n', [], ["a, b", "c\n\nd"]),
    ],
)
def test_the_header_is_told_from_the_data(tmp_path, text, columns, wanted):
    (tmp_path / "a.csv").write_text(text)
    assert [value for value, _ in read(tmp_path / "a.csv", columns=columns)] == wanted


@pytest.mark.parametrize(
    ("text", "columns", "words"),
    [
        ("message,category\na,spam\nb,question\n", [], "line 1: found no header.*'message', 'category'.*--column"),
        ("message,category\na,spam\nb,question\n", ["question"], "line 1: found no column 'question'"),
        ("first\nsecond\nreview\nthird\n", [], "line 1: found no header"),
        ("first\nsecond\n", [], "make the first line a header"),
        ("Is it on?,question\nBuy now,spam\n", [], "line 1: found no header"),
        ("review,1\ndull,0\n", [], "line 1: found no header"),
        ("a,question\nb,spam\nc,question\n", [], "line 1: found no header"),
        ("#1 film,spam\nb,question\nc,spam\n", [], "line 1: found no header"),
        ("text,label\na,1\nTotal,1\n", [], "line 3 looks like a row of totals"),
        ("Text,text,label\na,b,1\n", [], "two columns are called 'text'"),
        ("text,Label,label\na,0,1\n", [], "two columns are called 'label'"),
        ('text,label\n"Up" is good,1\n', [], "line 2: a cell begins with a quote"),
    ],
)
def test_an_uncertain_table_is_refused(tmp_path, text, columns, words):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        read(tmp_path / "a.csv", columns=columns)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "text,label\n#a,\nb,1\n"),
        ("a.jsonl", '{"text": "#a"}\n{"text": "b", "label": 1}'),
        ("a.json", '// note\n[{"text": "#a", "label": NaN}, {"text": "b", "label": 1}]'),
    ],
)
def test_an_empty_label_is_none(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name) == [("#a", None), ("b", "1")]


def test_a_text_file_has_no_columns(tmp_path):
    (tmp_path / "a.txt").write_text("question, or not\nb")
    assert read(tmp_path / "a.txt") == [("question, or not", None), ("b", None)]
    with pytest.raises(UsageError, match="has no columns to choose from"):
        read(tmp_path / "a.txt", columns=["b"])


def test_columns_that_are_left_out_are_named(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,label\na,b,1")
    source = Source(tmp_path / "a.csv")
    source.check()
    assert "the input was taken from 'question', and 'answer' left out" in "".join(source.notes)


def test_labels_that_are_stored_as_bytes_are_texts(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((1, 2)), label=np.array([b"cat"]))
    assert read(tmp_path / "a.npz")[0][1] == "cat"


def test_files_that_are_left_out_are_counted(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    for number in range(7):
        (tmp_path / f"{number}.heic").touch()
    source = Source(tmp_path)
    assert len(list(source.examples())) == 1
    assert list(source.notes) == [f"7 file(s) of another kind were left out, such as {tmp_path / '0.heic'}"]


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_stereo_sound_of_any_depth_runs_from_minus_one_to_one(tmp_path, width):
    half = 2 ** (8 * width - 1)
    values = [value + half * (width == 1) for value in (-half, half // 2, 0, -half // 4)]
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, width, 8000, 0, "NONE", ""))
        file.writeframes(b"".join(value.to_bytes(width, "little", signed=width > 1) for value in values))
    assert read(tmp_path)[0][0].samples.tolist() == [[-1, 0.5], [0, -0.25]]


@pytest.mark.parametrize(("samples", "words"), [([0, 30000], "floats up to 30000"), ([], "no samples")])
def test_a_sound_without_a_known_range_is_refused(tmp_path, samples, words):
    wavfile.write(tmp_path / "a.wav", 8000, np.array(samples, np.float32))
    with pytest.raises(UsageError, match=words):
        read(tmp_path)
