"""`replace_pooling` gives PyTorch's results, and keeps everything else about a module."""

import copy
import math
import pickle

import pytest

from poolserve import InvalidArgumentError

MODULES = [
    ("MaxPool", {"kernel_size": 3, "stride": 2, "padding": 1}),
    ("MaxPool", {"kernel_size": 2, "dilation": 2, "ceil_mode": True, "return_indices": True}),
    ("AvgPool", {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}),
    ("LPPool", {"norm_type": 2, "kernel_size": 2, "ceil_mode": True}),
    ("LPPool", {"norm_type": math.inf, "kernel_size": 2}),
    ("AdaptiveMaxPool", {"output_size": 3, "return_indices": True}),
    ("AdaptiveAvgPool", {"output_size": 3}),
]
# Each rank compiles its own kernels, so `make test` has one.
RANKS = [2, *(pytest.param(rank, marks=pytest.mark.extended) for rank in (1, 3))]
NETWORKS = ["create_resnet", "create_googlenet"]


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(("prefix", "params"), MODULES)
def test_module_matches_pytorch(torch, helpers, prefix, params, rank):
    module = getattr(torch.nn, f"{prefix}{rank}d")(**params)
    replaced = helpers.create_replaced_copy(module)
    assert type(replaced).__name__ == f"Poolserve{prefix}{rank}d"
    x = torch.randn(2, 3, *(7, 8, 9)[:rank])
    for each in (x, x[0], x[:0], x.transpose(-1, -2) if rank > 1 else x.flip(-1)):
        helpers.assert_same_results(replaced, module, each)
        with torch.inference_mode():
            torch.testing.assert_close(replaced(each), module(each))


@pytest.mark.parametrize("rank", RANKS)
def test_unpooling_matches_pytorch(torch, helpers, client, rank):
    module = getattr(torch.nn, f"MaxUnpool{rank}d")(2)
    replaced = helpers.create_replaced_copy(module, client)
    x = torch.randn(2, 3, *(7, 8, 9)[:rank])
    y, indices = getattr(torch.nn, f"MaxPool{rank}d")(2, return_indices=True)(x)
    for output_size in (x.shape, list(x.shape[2:])):
        for batch in (slice(None), 0):
            arguments = indices[batch], output_size
            helpers.assert_same_results(
                lambda y, arguments=arguments: replaced(y, *arguments),
                lambda y, arguments=arguments: module(y, *arguments),
                y[batch],
            )
    y, indices = getattr(torch.nn, f"MaxPool{rank}d")(2, return_indices=True)(
        module(y, indices * 0)
    )
    torch.testing.assert_close(replaced(y, indices), module(y, indices))
    with pytest.raises(ValueError, match="invalid output_size"):
        replaced(y, indices, [20] * rank)
    with pytest.raises(InvalidArgumentError, match=r"^indices"):
        replaced(y, indices + 10**6)


@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("network", NETWORKS)
def test_network_matches_pytorch(torch, helpers, client, network, memory_format):
    model = getattr(helpers, network)().to(memory_format=getattr(torch, memory_format))
    x = torch.randn(2, 3, 20, 20).contiguous(memory_format=getattr(torch, memory_format))
    helpers.assert_same_results(helpers.create_replaced_copy(model, client), model, x)
    if client:  # One call for each pass of each pooling module.
        assert client.stats.requests == {"create_resnet": 4, "create_googlenet": 8}[network]


def test_channels_last_is_preserved(torch, helpers, client):
    x = torch.randn(2, 16, 9, 9).contiguous(memory_format=torch.channels_last)
    for module in (torch.nn.MaxPool2d(3, 2, 1, return_indices=True), torch.nn.AvgPool2d(3, 1, 1)):
        replaced = helpers.create_replaced_copy(module, client)
        for each in (x, x[:, :8]):
            actual, expected = (helpers.compute_results(m, each) for m in (replaced, module))
            torch.testing.assert_close(actual, expected, check_stride=True)


@pytest.mark.parametrize("rank", RANKS)
def test_autocast_gives_the_dtypes_of_pytorch(torch, helpers, rank):
    x = torch.randn(2, 3, *(7, 8, 9)[:rank], dtype=torch.bfloat16)
    for prefix, params in [*MODULES, ("MaxUnpool", {"kernel_size": 2})]:
        module = getattr(torch.nn, f"{prefix}{rank}d")(**params)
        inputs = [x, torch.zeros_like(x, dtype=torch.int64)][: 1 + (prefix == "MaxUnpool")]
        with torch.autocast("cpu"):
            expected = module(*inputs)
            actual = helpers.create_replaced_copy(module)(*[each[:0] for each in inputs])
        if "return_indices" in params:
            actual, expected = actual[0], expected[0]
        assert actual.dtype == expected.dtype, module


def test_network_matches_pytorch_under_autocast(torch, helpers):
    model = helpers.create_resnet()
    with torch.autocast("cpu"):
        replaced, x = helpers.create_replaced_copy(model), torch.randn(2, 3, 20, 20)
        helpers.assert_same_results(replaced, model, x, rtol=0.02, atol=0.02)


def test_only_modules_with_pytorchs_forward_are_replaced(torch, api):
    class Stem(torch.nn.MaxPool2d):
        def __init__(self):
            super().__init__(3, 2, 1)

    class Doubled(torch.nn.MaxPool2d):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = torch.nn.MaxPool2d(2)
    patched.forward = torch.neg
    others = [Doubled(2), patched, torch.nn.FractionalMaxPool2d(2, 2), torch.nn.ReLU()]
    states = [(type(module), vars(module).copy()) for module in others]
    model = torch.nn.ModuleList([Stem(), *others])
    assert api.replace_pooling(model) is model
    assert [(type(module), vars(module)) for module in others] == states
    assert isinstance(model[0], Stem)
    y = model[0](torch.randn(1, 1, 4, 4, requires_grad=True))
    assert y.grad_fn.name() == "PoolservePoolingBackward"


def test_hooks_sharing_and_mode_are_kept(torch, api):
    module, shapes = torch.nn.MaxPool2d(3, 2, 1).eval(), []
    handle = module.register_forward_hook(lambda module, inputs, y: shapes.append(y.shape[-1]))
    model = api.replace_pooling(torch.nn.Sequential(module, module))
    assert model[0] is model[1] is module and not module.training and not model.state_dict()
    model(torch.randn(1, 1, 8, 8))
    handle.remove()
    model(torch.randn(1, 1, 8, 8))
    assert shapes == [4, 2]


def test_assigned_parameter_takes_effect(torch, helpers):
    module, x = torch.nn.MaxPool2d(3, 2, 1), torch.randn(1, 3, 8, 8)
    replaced = helpers.create_replaced_copy(module)
    replaced(x)
    for each in (module, replaced):
        each.ceil_mode = each.return_indices = True
    helpers.assert_same_results(replaced, module, x)


def test_copies_keep_their_executor(torch, api, remote_client):
    x = torch.randn(1, 3, 8, 8)
    module = torch.nn.MaxPool2d(3, 2, 1)
    expected = module(module(x))
    model = api.replace_pooling(torch.nn.Sequential(module, module), remote_client)
    deep_copy, unpickled = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    api.replace_pooling(model)  # It changes the client of the original only.
    for each in (model, deep_copy, unpickled):
        assert each[0] is each[1] and type(each[0]) is type(module)
        assert torch.equal(each(x), expected)
    assert remote_client.stats.requests == unpickled[0]._client.stats.requests == 2
    unpickled[0]._client.close()


def test_invalid_module_leaves_the_model_unchanged(torch, api):
    model = torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.AvgPool2d({2}))
    with pytest.raises(InvalidArgumentError, match=r"^kernel_size=\{2\}"):
        api.replace_pooling(model)
    assert type(model[0]) is torch.nn.MaxPool2d
    with pytest.raises(InvalidArgumentError, match=r"^model='dict'"):
        api.replace_pooling(model[0]._modules)
