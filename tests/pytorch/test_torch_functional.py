"""`pool` and `unpool` in eager mode, with any system's pooling."""

import contextlib
import dataclasses
import functools
import gc
import math
import weakref

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, InvalidArgumentError, Quantization, layer
from poolserve_client import AsyncClient, Client
from poolserve_client.job import Operation
from support import golden
from support.random_cases import create_random_tensor, for_examples, jobs

MAX = layer("torch", "max_pool2d", kernel_size=3, stride=2, padding=1)
AVERAGE = layer("torch", "avg_pool2d", kernel_size=3, stride=1, padding=1)
CAFFE = layer("caffe", "Pooling", pool="AVE", kernel_size=3, stride=2, pad=1)
WINDOW = {"window": 3, "stride": 2, "padding": 1}


@pytest.fixture(params=["fast_path", "operators"])
def dispatch_mode(request, torch):
    """Run the test on each eager path. A function mode makes calls go through the operators."""
    with torch.device("cpu") if request.param == "operators" else contextlib.nullcontext():
        yield


def assert_matches_numpy_api(torch, api, x, pooling, client=None):
    tensor = torch.from_numpy(x).requires_grad_()
    y = api.pool(tensor, pooling, client)
    np.testing.assert_array_equal(y.detach(), poolserve.pool(x, pooling), strict=True)
    grad_y = torch.randint(1, 9, y.shape, dtype=y.dtype)
    y.backward(grad_y)
    expected = poolserve.pool_backward(x, grad_y.numpy(), pooling)
    np.testing.assert_array_equal(tensor.grad, expected, strict=True)


@pytest.mark.parametrize(
    "pooling",
    [
        CAFFE,
        layer("caffe", "Pooling", kernel_size=3, stride=2, pad=1),
        layer("onnx", "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        Descriptor(reduction="max", missing_index=0, nan="ignore", initial=0, **WINDOW),
        Descriptor(reduction="max", count_padding=True, **WINDOW),
        Descriptor(reduction="max", gradient="all_ties", **WINDOW),
        Descriptor(reduction="min", **WINDOW),
        Descriptor(reduction="sum", **WINDOW),
    ],
    ids=["caffe_average", "caffe_max", "onnx", "missing_index", "padding", "ties", "min", "sum"],
)
def test_gradient_is_the_systems_own(torch, api, dispatch_mode, pooling):
    x = create_random_tensor(0, (2, 3, 8, 8), "float32")
    x[0, 0], x[0, 1], x[0, 2] = np.nan, -np.inf, -1
    assert_matches_numpy_api(torch, api, x, pooling)


@pytest.mark.slow
@for_examples(150, jobs(Operation.POOL_BACKWARD))
def test_random_descriptor_matches_the_numpy_api(job):
    import torch

    import poolserve.torch as api

    x = create_random_tensor(0, job.inputs[0].shape, "float32", special=True)
    pooling = dataclasses.replace(job.pooling, accumulator="accurate")
    assert_matches_numpy_api(torch, api, x, pooling)


def test_fused_activation_is_differentiated(torch, api, helpers, dispatch_mode):
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    pooling = layer("tflite", "AVERAGE_POOL_2D", fused_activation_function="RELU6", **window)

    def pool_natively(x):
        return torch.nn.functional.avg_pool2d(x.movedim(-1, 1), 2).clamp(0, 6).movedim(1, -1)

    x = 10 * torch.randn(2, 8, 8, 3)
    helpers.assert_same_results(lambda x: api.pool(x, pooling), pool_natively, x)


def test_half_dtype_that_the_system_lacks_is_pooled_in_float32(torch, api, helpers, client):
    helpers.assert_same_results(
        lambda x: api.pool(x, CAFFE, client),
        lambda x: api.pool(x.float(), CAFFE).bfloat16(),
        torch.randn(2, 3, 8, 8, dtype=torch.bfloat16),
    )


def test_indices_round_trip(torch, api, helpers, dispatch_mode):
    x, functional = torch.randn(2, 3, 9, 9), torch.nn.functional
    expected = functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    torch.testing.assert_close(api.pool(x, MAX, return_indices=True), expected)
    with_indices = layer("torch", "max_pool2d", **dict(MAX.params), return_indices=True)
    torch.testing.assert_close(api.pool(x, with_indices), expected)
    y, indices = expected
    helpers.assert_same_results(
        lambda y: api.unpool(y, indices, MAX),
        lambda y: functional.max_unpool2d(y, indices, 3, 2, 1),
        y,
    )


@pytest.mark.parametrize(("reduction", "method"), [("average", "mean"), ("max", "amax")])
def test_spatial_axes_are_dropped(torch, api, helpers, dispatch_mode, reduction, method):
    pooling = Descriptor(reduction=reduction, keep_dims=False)
    x = torch.randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    helpers.assert_same_results(
        lambda x: api.pool(x, pooling), lambda x: getattr(x, method)((2, 3)), x
    )
    assert api.pool(x.to("meta"), pooling).shape == (2, 8)


def test_integers_are_pooled(torch, api):
    x = torch.arange(48).view(1, 3, 4, 4)
    assert torch.equal(api.pool(x, MAX), torch.nn.functional.max_pool2d(x, 3, 2, 1))
    for device in ("cpu", "meta"):
        assert api.pool(x.to(device, torch.int8), Descriptor(reduction="sum")).dtype == torch.int64


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_output_and_unneeded_input_may_be_modified_in_place(torch, api, dispatch_mode, dtype):
    leaf = torch.ones(1, 3, 8, 8, dtype=getattr(torch, dtype), requires_grad=True)
    for pooling in (MAX, Descriptor(reduction="average")):
        x = leaf.clone()
        y = api.pool(x, pooling).mul_(2)
        x.fill_(math.nan)
        assert torch.autograd.grad(y.sum(), leaf)[0].sum() == 2 * y.numel()


def test_modified_saved_input_is_detected(torch, api, dispatch_mode):
    x = torch.ones(1, 3, 8, 8, requires_grad=True).clone()
    y = api.pool(x, Descriptor(reduction="max", gradient="all_ties", **WINDOW))
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradient_penalty_matches_pytorch(torch, helpers):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1))
    gradients = []
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    for each in (helpers.create_replaced_copy(model), model):
        (grad_x,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        gradients.append(torch.autograd.grad(grad_x.square().sum(), [x, *each.parameters()]))
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_unimplemented_derivatives_raise(torch, api):
    x = torch.randn(1, 3, 8, 8, requires_grad=True)
    y = api.pool(x, Descriptor(reduction="max", gradient="all_ties", **WINDOW))
    (grad_x,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad_x.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        api.pool(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), MAX)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vectorized_gradients_and_checkpoints_match_pytorch(torch, helpers):
    from torch.utils.checkpoint import checkpoint

    model = torch.nn.Sequential(torch.nn.MaxPool2d(3, 2, 1), torch.nn.AvgPool2d(3, 1, 1))
    replaced, x = helpers.create_replaced_copy(model), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(
        torch.vmap(torch.func.grad(lambda x: replaced(x).square().sum()))(x),
        torch.vmap(torch.func.grad(lambda x: model(x).square().sum()))(x),
    )
    compute_jacobian = functools.partial(torch.autograd.functional.jacobian, vectorize=True)
    torch.testing.assert_close(compute_jacobian(replaced, x[:1]), compute_jacobian(model, x[:1]))
    helpers.assert_same_results(lambda x: checkpoint(replaced, x, use_reentrant=False), model, x)


def test_meta_tensor_gets_the_output_shape(torch, api):
    y = api.pool(torch.empty(2, 3, 8, 8, device="meta"), CAFFE)
    assert (y.shape, y.device.type) == ((2, 3, 5, 5), "meta")


def test_gpu_kernel_wrapper_is_correct_on_host_tensors(torch, helpers, monkeypatch):
    monkeypatch.setattr("poolserve_client.torch.kernels.RESIDENT_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr("poolserve_client.torch.fast_path._plans", {})
    x = torch.randn(2, 8, 9, 9).contiguous(memory_format=torch.channels_last)
    for return_indices in (False, True):
        module = torch.nn.MaxPool2d(3, 2, 1, return_indices=return_indices)
        replaced = helpers.create_replaced_copy(module)
        helpers.assert_same_results(replaced, module, x, check_stride=True)


def test_client_lives_until_the_backward_pass_and_no_longer(torch, api, server, dispatch_mode):
    x, client = torch.randn(1, 3, 8, 8, requires_grad=True), Client(server.address)
    y, reference = api.pool(x, MAX, client), weakref.ref(client)
    del client
    y.sum().backward()
    assert x.grad.sum() == y.numel()
    del y
    gc.collect()
    assert reference() is None


def test_invalid_arguments_are_named(torch, api, dispatch_mode, monkeypatch):
    x = torch.zeros(1, 3, 8, 8)
    for message, call in {
        "x='ndarray'": lambda: api.pool(x.numpy(), MAX),
        "pooling=2": lambda: api.pool(x, 2),
        "client='localhost:1'": lambda: api.pool(x, MAX, "localhost:1"),
        "client=<.*: must be a": lambda: api.pool(x, MAX, AsyncClient("127.0.0.1:1")),
        "dtype='bool'": lambda: api.pool(x.bool(), MAX),
        r"shape=\(8, 8\)": lambda: api.pool(x[0, 0], MAX),
        "reduction='average'": lambda: api.pool(x, AVERAGE, return_indices=True),
        "indices='float32'": lambda: api.unpool(x, x, MAX),
        "indices='meta'": lambda: api.unpool(x, x.long().to("meta"), MAX),
        "shape=-1": lambda: api.unpool(x, x.long(), MAX, shape=(-1, 3, 15, 15)),
        "pooling='exit": lambda: torch.ops.poolserve.pool(x, "exit()", "local"),
        r"pooling='\[\]'": lambda: torch.ops.poolserve.pool(x, "[]", "local"),
    }.items():
        with pytest.raises(InvalidArgumentError, match=f"^{message}"):
            call()
    monkeypatch.setattr("poolserve_client.torch.executors.local_provider", None)
    with pytest.raises(InvalidArgumentError, match=r"^client=None: pass a Client"):
        api.pool(x, MAX)


def test_serialized_pooling_round_trips(api):
    from poolserve_client.torch.serialization import parse_pooling, serialize_pooling

    quantization = Quantization(input_scale=0.1, output_zero_point=3)
    poolings = [
        Descriptor(reduction="max", window=(2, 3), padding=((0, 1), (1, 2)), initial=-0.0),
        Descriptor(reduction="max", initial=2**63 - 1, clamp=(None, 6), layout="NHWC"),
        Descriptor(reduction="average", output_size=(None, 2), quantization=quantization),
        Descriptor(reduction="lp", p=-math.inf, window=2, padding="same"),
    ]
    for system in golden.SYSTEMS:
        cases = [case for case in golden.load_cases(system) if "error" not in case]
        poolings += [layer(system, case["op"], **case["params"]) for case in cases]
    assert [parse_pooling(serialize_pooling(pooling)) for pooling in poolings] == poolings


def test_pooled_input_can_still_be_resized(torch, api):
    x, pooling = torch.ones(1, 2, 4), Descriptor(reduction="max", window=2)
    api.pool(x, pooling)
    poolserve.pool(x, pooling)
    assert x.resize_(100).shape == (100,)


def test_tensor_without_memory_is_zero_or_rejected(torch):
    class Wrapper(torch.Tensor):  # As DTensor and MaskedTensor are.
        @classmethod
        def __torch_dispatch__(cls, function, types, args, kwargs=None):
            return args[0]

    x, zeros = torch.ones(1, 2, 4), torch._efficientzerotensor((2, 2, 400))
    for view in (zeros[:1], zeros[1:]):
        assert poolserve.max_pool(view).tolist() == [[[0], [0]]]
    assert poolserve.max_pool(x[1:]).shape == (0, 2, 1)
    wrappers = [Wrapper._make_wrapper_subclass(Wrapper, x.shape, x.stride(), n) for n in (0, 8)]
    for tensor in (x.to("meta"), torch._to_functional_tensor(x), *wrappers):
        with pytest.raises(InvalidArgumentError, match="x is not an array on the CPU"):
            poolserve.max_pool(tensor)
    with pytest.raises(InvalidArgumentError, match="out is not an array on the CPU"):
        poolserve.max_pool(x, out=zeros[:1, :, :1])


def test_memory_format_of_a_permuted_input_matches_pytorch(torch, helpers, dispatch_mode):
    module, images = torch.nn.AvgPool2d(2), torch.randn(2, 6, 6, 8)
    replaced = helpers.create_replaced_copy(module)
    for x in (
        images[0].permute(2, 0, 1)[None],
        images.transpose(1, 3),
        images.permute(0, 3, 1, 2)[:, :4],
    ):
        helpers.assert_same_results(replaced, module, x)
        assert replaced(x).stride() == module(x).stride()


def test_plain_operations_read_a_module_or_tensor_on_every_call(torch):
    x, module, window = np.ones((1, 1, 12), np.float32), torch.nn.MaxPool1d(2), torch.tensor(2)
    for size in (2, 3):
        module.kernel_size = module.stride = size
        window.fill_(size)
        for _ in range(40):
            results = poolserve.pool(x, module), poolserve.max_pool(x, (window,))
            assert [y.shape[-1] for y in results] == [12 // size] * 2
    assert poolserve.output_shape((None, 1, 12), "MaxPool1d(4)") == (1, 1, 3)


def test_l1_gradient_of_a_nan_window_equals_that_of_pytorch(torch, api):
    x = torch.tensor([[[math.nan, 1, 2, -3, math.inf, 1, math.inf, -math.inf]]], requires_grad=True)
    pooling = layer("torch", "lp_pool1d", norm_type=1, kernel_size=2)
    expected, actual = (
        torch.autograd.grad(y.sum(), x)[0]
        for y in (torch.nn.functional.lp_pool1d(x, 1, 2), api.pool(x, pooling))
    )
    assert actual.tolist() == expected.tolist() == [[[0, 0, 1, 1, 1, 1, 0, 0]]]
