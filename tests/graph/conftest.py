import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def may_fall_back():
    """pytest undoes this after the test. A test's own filter would lose to its module's."""
    warnings.filterwarnings("ignore", "torchq: .* runs unfused")
