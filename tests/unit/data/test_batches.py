import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from torchparity import Target
from torchparity.common.errors import UsageError
from torchparity.data.batches import Data
from torchparity.models import loaded
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.examples import Fit
from torchparity.models.suites.catalogue import Entry
from torchparity.models.transformers import preprocessing
from torchparity.models.vision import image_models


class Model(torch.nn.Module):
    def forward(self, x, label=None):
        return x * 2


def first_batch(path, *example, **options):
    built, chosen = Built(Target(Model(), example)), CaseOptions(data=str(path), **options)
    return next(Data(built, loaded.prepare(built, chosen), chosen, None).batches())


def numbers(tmp_path, text, dtype=torch.float64):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    batch = first_batch(tmp_path / "a.csv", torch.ones(2, 2, dtype=dtype), columns=("a", "b"))
    return batch.inputs.tensors()["x"].flatten().tolist()


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('a,b\n"12,000",3\n"1,234,567",2.5\n', [12000, 3, 1234567, 2.5]),
        ("a;b\n1,250;3\n1.234,5;-2,5\n", [1.25, 3, 1234.5, -2.5]),
        ("a;b\n12.000;1e3\n1\xa0234,5;0,125\n", [12000, 1000, 1234.5, 0.125]),
        ("a,b\n3.125,1\n2,3\n", [3.125, 1, 2, 3]),
    ],
)
def test_the_file_settles_its_decimal_mark(tmp_path, text, wanted):
    assert numbers(tmp_path, text) == wanted


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('a,b\n1,2\n"12,000",3\n', "line 3: '12,000' may be 12 or 12000.*without thousands separators"),
        ("a;b\n12,000;2.5\n1;2,5\n", "line 2: '12,000' may be 12 or 12000"),
        ("a;b\n12.000;2\n1;2\n", "line 2: '12.000' may be 12 or 12000"),
        ("a,b\n1,2\n3,n/a\n", "line 3: the model takes numbers, but 'n/a' is none"),
    ],
)
def test_a_number_that_the_file_does_not_settle_is_refused(tmp_path, text, words):
    with pytest.raises(UsageError, match=words):
        numbers(tmp_path, text)


def test_a_fraction_is_not_rounded_for_a_model_of_integers(tmp_path):
    assert numbers(tmp_path, "a,b\n1,2.0\n3,4\n", torch.int64) == [1, 2, 3, 4]
    with pytest.raises(UsageError, match=r"takes torch\.int64"):
        numbers(tmp_path, "a,b\n1,2.5\n3,4\n", torch.int64)


def test_an_array_called_label_goes_to_an_argument_of_that_name(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), label=np.array([4, 5]))
    batch = first_batch(tmp_path / "a.npz", torch.ones(2, 3), torch.tensor([0, 0]))
    assert batch.inputs.tensors()["label"].tolist() == [4, 5]
    assert [example.label for example in batch.examples] == [None, None]
    assert [example.label for example in first_batch(tmp_path / "a.npz", torch.ones(2, 3)).examples] == [4, 5]


PICTURES = [Image.new("RGB", size, "white") for size in ((40, 30), (30, 50))]


@pytest.mark.parametrize("sides", [(256, 256), (518, 518), (96, 128)])
@pytest.mark.parametrize("kind", ["Bit", "ConvNext", "DeiT", "ViT", "timm", "torchvision"])
def test_images_are_fitted_to_a_fixed_size(kind, sides):
    fit = Fit({"pixel_values": (None, 3, *sides)}, real=2)
    if kind.islower():
        module = torch.nn.Module()
        module.pretrained_cfg = {"input_size": (3, 224, 224), "crop_pct": 0.9}
        entry = Entry(library=kind, architecture="resnet18")
        (pixels,) = preprocessing.for_images(lambda size: image_models._transform(entry, module, size))(PICTURES, fit)
    else:
        pixels = preprocessing._images(getattr(transformers, f"{kind}ImageProcessor")(), PICTURES, fit)["pixel_values"]
    assert pixels.shape == (2, 3, *sides)
    assert pixels.min() > 0.9  # All is white, so nothing was padded.
    assert fit.changes == {"images were resized to the fixed {}x{}".format(*sides): 2}
