import pytest
import torch

from torchparity.models.inputs import Inputs
from torchparity.workflows.explain.workarounds import examples


def test_a_stored_tensor_goes_to_its_own_argument(tmp_path):
    other = Inputs((), {"ids": torch.arange(3), "mask": torch.ones(3)}, ())
    examples.store(other, tmp_path)
    names = {"__name__": "workaround", "__file__": str(tmp_path / "workaround.py")}
    exec(examples.like(other, "longer", other).code, names)
    mask, ids = torch.zeros(2), torch.arange(2)
    torch.testing.assert_close(names["example"]((), {"mask": mask, "ids": ids}), ((), other.kwargs))
    with pytest.raises(ValueError, match=r"Pass the tensors as kwargs\['ids'\]"):
        names["example"]((mask, ids), {})
