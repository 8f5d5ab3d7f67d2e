import pytest

from testkit.models import save_tiny
from tests.support import quantized


@pytest.fixture
def checkpoint(request, tmp_path):
    """The tiny Llama in each format."""
    if write := quantized.WRITERS.get(request.param):
        return write(quantized.ORIGINAL, tmp_path / "quantized")
    return quantized.fixture(request.param, tmp_path / "quantized")


@pytest.fixture(scope="session")
def gpt_oss(tmp_path_factory):
    """A model whose checkpoint has fused experts."""
    shape = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 1}
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
    return save_tiny(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", dtype="bfloat16", **shape, **experts)
