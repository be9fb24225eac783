import json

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
        ("a.csv", "Reviews\nID;Text;Label\n# a comment\n7;slow, boring café;0\n8;#1 film;1".encode("cp1252")),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_has_one_example_a_line(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("slow, boring café\r\n\r\n#1 film".encode(encoding))
    assert read(tmp_path / "a.txt") == [(text, None) for text, _ in ROWS]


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
        ("a.txt", b"\n", "has no examples"),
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
