"""Runs the cases of trainers.py under torchrun."""

import pytest
import torchrun

pytestmark = [pytest.mark.stacks, pytest.mark.xdist_group("trainers")]
pytest.importorskip("torchvision", reason="needs the stacks extra")

CASES = "stacks/trainers.py"


@pytest.mark.parametrize("name", torchrun.cases(CASES))
def test_case(device, name):
    torchrun.check_case(CASES, name, device, 2)
