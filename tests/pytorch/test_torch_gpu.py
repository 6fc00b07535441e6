"""Replaced modules on CUDA tensors."""

import math

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def require_cuda_build(torch, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch build cannot use the GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("network", ["create_resnet", "create_googlenet"])
def test_cuda_network_matches_pytorch(torch, helpers, network, memory_format, backend):
    options = {"device": "cuda", "memory_format": getattr(torch, memory_format)}
    model = getattr(helpers, network)().to(**options)
    replaced = helpers.create_replaced_copy(model)
    if backend:
        replaced = torch.compile(replaced, backend=backend, fullgraph=True)
    x = torch.randn(2, 3, 20, 20).to(**options)
    helpers.assert_same_results(replaced, model, x, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_cuda_indices_and_unpooling_on_a_side_stream(torch, helpers, client, dtype, memory_format):
    modules = torch.nn.ModuleList(
        [torch.nn.MaxPool2d(2, return_indices=True), torch.nn.MaxUnpool2d(2)]
    )

    def create_function(max_pool, max_unpool):
        return lambda x: (max_unpool(*max_pool(x)), *max_pool(x))

    expected_function = create_function(*modules)
    actual_function = create_function(*helpers.create_replaced_copy(modules, client))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):  # The first call takes the general path.
            x = torch.randn(4, 16, 32, 32, device="cuda", dtype=getattr(torch, dtype))
            torch.cuda._sleep(20_000_000)
            x = (x + 1).contiguous(memory_format=getattr(torch, memory_format))
            helpers.assert_same_results(actual_function, expected_function, x)


def test_cuda_autocast_gives_the_dtypes_of_pytorch(torch, helpers):
    nn, x = torch.nn, torch.rand(2, 8, 8, 8, device="cuda", dtype=torch.float16)
    for module in (nn.MaxPool2d(2), nn.AvgPool3d(2), nn.LPPool2d(2, 2), nn.LPPool2d(math.inf, 2)):
        with torch.autocast("cuda"):
            torch.testing.assert_close(helpers.create_replaced_copy(module)(x), module(x))
