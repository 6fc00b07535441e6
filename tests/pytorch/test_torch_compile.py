"""The operators under `torch.library.opcheck`, `torch.compile` and `torch.export`."""

import copy
import sys

import pytest

from poolserve import Descriptor, InvalidArgumentError, Quantization, layer
from poolserve_client import Client
from support.servers import run_python
from support.subprocesses import run_command

MAX = layer("torch", "max_pool2d", kernel_size=3, stride=2, padding=1)
AVERAGE = layer("torch", "avg_pool2d", kernel_size=3, stride=1, padding=1)
CAFFE = layer("caffe", "Pooling", pool="AVE", kernel_size=3, stride=2, pad=1)
NETWORKS = ["create_resnet", "create_googlenet"]
INDUCTOR = pytest.param("inductor", marks=pytest.mark.live)
OPERATORS = [
    "pool",
    "pool_with_indices",
    "unpool",
    "pool_forward",
    "pool_forward_with_indices",
    "pool_backward",
    "pool_backward_with_indices",
    "unpool_forward",
    "unpool_backward",
]


@pytest.mark.parametrize(
    ("memory_format", "dtype"),
    [
        ("channels_last", "float32"),
        pytest.param("contiguous_format", "bfloat16", marks=pytest.mark.extended),
    ],
)
@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(torch, api, name, memory_format, dtype):
    from poolserve_client.torch.serialization import serialize_pooling

    x = torch.randn(2, 8, 9, 9).to(
        getattr(torch, dtype), memory_format=getattr(torch, memory_format)
    )
    y, indices = api.pool(x, MAX, return_indices=True)
    x, y = x.requires_grad_(), y.requires_grad_()
    max_arguments = serialize_pooling(MAX), "local"
    average_arguments = serialize_pooling(AVERAGE), "local"
    arguments = {
        "pool": (x, *max_arguments),
        "pool_with_indices": (x, *max_arguments),
        "unpool": (y, indices, *max_arguments, None),
        "pool_forward": (x, *average_arguments),
        "pool_forward_with_indices": (x, *max_arguments),
        "pool_backward": (x.detach(), y, *max_arguments),
        "pool_backward_with_indices": (y, indices, *max_arguments, x.shape),
        "unpool_forward": (y, indices, *max_arguments, x.shape),
        "unpool_backward": (x, indices, *max_arguments),
    }[name]
    results = torch.library.opcheck(getattr(torch.ops.poolserve, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("network", NETWORKS)
def test_compiled_network_matches_pytorch(torch, helpers, client, network, backend):
    memory_format = torch.channels_last if client else torch.contiguous_format
    model = getattr(helpers, network)()
    replaced = helpers.create_replaced_copy(model, client)
    compiled = torch.compile(replaced, backend=backend, fullgraph=True)
    x = torch.randn(2, 3, 20, 20).contiguous(memory_format=memory_format)
    helpers.assert_same_results(compiled, model, x, rtol=1e-4, atol=1e-5)
    assert client is None or client.stats.requests >= 4


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_new_sizes_do_not_recompile(torch, api, helpers, backend):
    max_pool = api.replace_pooling(torch.nn.MaxPool2d(3, 2, 1, return_indices=True))
    max_unpool = api.replace_pooling(torch.nn.MaxUnpool2d(3, 2, 1))
    adaptive = Descriptor(reduction="average", output_size=(3, None))

    def run_model(x):
        x = api.pool(x, CAFFE)
        return api.pool(max_unpool(*max_pool(x), output_size=x.shape), adaptive) + 1

    compiled = torch.compile(run_model, backend=backend, fullgraph=True, dynamic=True)
    helpers.assert_same_results(compiled, run_model, torch.randn(2, 3, 20, 23))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(2, 3, 21, 22), (4, 5, 16, 9), (3, 3, 33, 33)]:
            helpers.assert_same_results(compiled, run_model, torch.randn(shape))


def test_another_pooling_or_client_recompiles(torch, api, remote_client):
    def pool(x, pooling, client):
        return api.pool(x, pooling, client)

    compiled, x = torch.compile(pool, backend="eager", fullgraph=True), torch.randn(2, 3, 8, 8)
    descriptors = [Descriptor(reduction="max", window=window, empty=0.5) for window in (2, 3)]
    for pooling in (MAX, AVERAGE, *descriptors):
        assert torch.equal(compiled(x, pooling, None), api.pool(x, pooling))
    assert torch.equal(compiled(x, AVERAGE, remote_client), api.pool(x, AVERAGE))
    assert remote_client.stats.requests == 1
    quantization = Quantization(input_scale=0.5, output_zero_point=3)
    pooling = Descriptor(reduction="max", quantization=quantization)
    assert torch.equal(compiled(x.char(), pooling, None), api.pool(x.char(), pooling))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x, copy.deepcopy(MAX), None)


def test_layer_may_be_created_in_compiled_code(torch, api):
    def pool(x):
        y = api.pool(x, layer("torch", "max_pool2d", kernel_size=[3, 3], stride=2, padding=1))
        return api.pool(
            y, Descriptor(reduction="average", window=3, stride=1, padding=1, count_padding=True)
        )

    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(torch.compile(pool, backend="eager", fullgraph=True)(x), pool(x))


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_compiled_inference_under_autocast(torch, api, backend):
    convolution, x = torch.nn.Conv2d(3, 3, 1), torch.randn(2, 3, 8, 8)

    def run_model(x):
        return api.pool(convolution(x), CAFFE)

    with torch.inference_mode(), torch.autocast("cpu"):
        y = torch.compile(run_model, backend=backend, fullgraph=True)(x)
        torch.testing.assert_close(y, run_model(x), rtol=0.02, atol=0.02)
    assert y.dtype == torch.bfloat16


@pytest.mark.filterwarnings("error:Dynamo detected a call to a `functools.lru_cache`")
def test_compiled_backward_of_an_eager_call_uses_the_operator(torch, api):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    y = api.pool(x, MAX)
    torch.compile(lambda: y.sum().backward(), backend="eager")()
    assert x.grad.sum() == y.numel()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_record_the_operator(torch, helpers):
    model = torch.nn.Sequential(torch.nn.MaxPool2d(3, 2, 1))
    replaced, x = helpers.create_replaced_copy(model), torch.randn(2, 3, 8, 8)
    for traced in (torch.fx.symbolic_trace(replaced), torch.jit.trace(replaced, x[:1])):
        assert torch.equal(traced(x), model(x))


def export_model(torch, model, *, strict):
    dynamic = torch.export.Dim.DYNAMIC
    dynamic_shapes = [{0: dynamic, 2: dynamic, 3: dynamic}]
    inputs = (torch.randn(2, 3, 20, 24),)
    return torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes, strict=strict)


@pytest.mark.extended
@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_is_decomposed_and_trained(torch, helpers, strict):
    model = helpers.create_googlenet()
    program = export_model(torch, helpers.create_replaced_copy(model), strict=strict)
    for each in (program, program.run_decompositions()):
        helpers.assert_same_results(each.module(), model, torch.randn(3, 3, 17, 31))


def run_saved_models(directory, address):
    import torch

    x, expected = torch.load(f"{directory}/tensors.pt")
    # Unpickling a replaced model imports poolserve.torch, which registers the operators.
    torch.testing.assert_close(torch.load(f"{directory}/model.pt", weights_only=False)(x), expected)
    torch.testing.assert_close(torch.export.load(f"{directory}/local.pt2").module()(x), expected)
    remote_model = torch.export.load(f"{directory}/remote.pt2").module()
    with pytest.raises(InvalidArgumentError, match=rf"^client='{address}'.*register_client"):
        remote_model(x)
    with Client(address) as client:
        sys.modules["poolserve.torch"].register_client(client)
        torch.testing.assert_close(remote_model(x), expected)
        assert client.stats.requests == 2


def test_saved_models_run_in_a_new_process(torch, helpers, server, tmp_path):
    model, x = helpers.create_resnet().eval(), torch.randn(3, 3, 17, 31)
    torch.save((x, model(x)), tmp_path / "tensors.pt")
    torch.save(helpers.create_replaced_copy(model), tmp_path / "model.pt")
    for name, client in {"local": None, "remote": Client(server.address, token="s3cret")}.items():
        program = export_model(torch, helpers.create_replaced_copy(model, client), strict=False)
        torch.export.save(program, tmp_path / f"{name}.pt2")
    archive = (tmp_path / "remote.pt2").read_bytes()
    assert server.address.encode() in archive and b"s3cret" not in archive
    run_python(run_saved_models, tmp_path, server.address)


def test_importing_poolserve_does_not_import_torch():
    code = "import sys, poolserve, poolserve_client.client; print('torch' in sys.modules)"
    assert run_command(sys.executable, "-c", code) == "False\n"
