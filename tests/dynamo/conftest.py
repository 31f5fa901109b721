import warnings

import pytest
import torch

from fp8ir.dynamo import Backend


@pytest.fixture
def backend():
    """Each test starts afresh, and fails if a graph is run uncompiled."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fp8ir runs this function in PyTorch")
        yield Backend()
    torch.compiler.reset()
