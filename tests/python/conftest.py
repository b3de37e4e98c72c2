import os

import pytest
import torch

# Exact arithmetic lets the limits here be tight. The tests that start other processes run those with the default.
os.environ["QUANTJIT_INT8"] = "0"
os.environ["QUANTJIT_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # other tests run beside these
torch.set_num_threads(1)

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_card)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_card)])
def card(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(int(os.environ.get("QUANTJIT_TEST_SEED", "1")))
