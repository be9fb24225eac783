import pytest

from torchparity.common.errors import UsageError
from torchparity.workflows.check import config, plan
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.settings import Settings


@pytest.mark.parametrize(("flag", "used"), [(None, "cp1250"), ("cp1251", "cp1251")])
def test_the_encoding_comes_from_the_flag_or_the_config(tmp_path, monkeypatch, flag, used):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").touch()
    (tmp_path / "m.py").write_text("def build(): ...")
    config.FILE.write_text('[tool.torchparity.targets.m]\ntarget = "m.py:build"\ndata = "a.txt"\nencoding = "cp1250"')
    planned = plan.Planner(CheckOptions(encoding=flag)).experiment()
    assert Settings.model_validate(planned.settings).options(planned.cases[0], "cpu").encoding == used
    assert ("cp1251" in planned.repeat(planned.cases[0])) == bool(flag)
    with pytest.raises(UsageError, match="unknown encoding 'czech'"):
        plan.Planner(CheckOptions(encoding="czech")).experiment()
