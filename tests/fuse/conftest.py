import pytest
import torch
from oracle import random


@pytest.fixture
def x(device):
    return random(5, 4, 6, device=device, dtype=torch.float64, std=3)
