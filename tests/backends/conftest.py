import pytest

from lowlight.backends import get_backend


@pytest.fixture
def torch_backend(monkeypatch):
    """The PyTorch backend on the CPU. As on a GPU, NumPy cannot read its arrays without `to_numpy`."""
    torch = pytest.importorskip("torch")

    def refuse_conversion(*args, **kwargs):
        raise TypeError("a tensor was converted to NumPy implicitly, which fails on a GPU")

    monkeypatch.setattr(torch.Tensor, "__array__", refuse_conversion)
    return get_backend("torch:cpu")
