"""`poolserve serve --models`: the file's validation, and the models that it defines."""

import subprocess
import time

import numpy as np
import pytest
import tritonclient.grpc as triton

import poolserve
from poolserve.engine.cpu import CpuBackend
from poolserve.engine.device_router import DeviceRouter
from poolserve.engine.gpu import GpuBackend
from poolserve.engine.precompile import compile_job
from poolserve.service.model_file import read_model_file
from poolserve.service.settings import Settings
from support.fake_cuda import FakeCudaDriver
from support.inference_helpers import MANUAL_MODEL_FILE_TEXT, MANUAL_TEXT, create_inputs
from support.random_cases import create_random_tensor
from support.servers import EPHEMERAL_PORT_FLAGS, POOLSERVE_COMMAND, Server

STEM = """
[models.stem]
system = "caffe"
op = "Pooling"
params = { pool = "MAX", kernel_size = 3, stride = 2 }
shapes = [[1, 4, 16, 16], [2, 4, 12, 16]]
dtypes = ["float32"]
"""
ARGMIN = """
[models."text/argmin"]
pooling = { reduction = "min", layout = "NWC" }
operation = "pool_with_indices"
shapes = [[2, 5, 8]]
dtypes = ["float16"]
"""
SUM = """
[models.sum]
pooling = { reduction = "sum" }
shapes = [[1, 2, 4]]
dtypes = ["int8"]
"""
MASKED_MEAN = """
[models.masked_mean]
pooling = { reduction = "average", layout = "NWC" }
operation = "pool_masked"
shapes = [[1, 2, 1]]
"""
STEM_LAYER = poolserve.layer("caffe", "Pooling", pool="MAX", kernel_size=3, stride=2)


def read_models(directory, text):
    path = directory / "models.toml"
    path.write_bytes(text.encode(errors="surrogateescape"))
    return read_model_file(path, Settings().limits)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "models.toml"
    path.write_text(STEM + ARGMIN + SUM + MASKED_MEAN)
    return path


@pytest.fixture(scope="module")
def client(model_path):
    with (
        Server("--models", model_path) as server,
        triton.InferenceServerClient(server.address) as connected_client,
    ):
        yield connected_client


@pytest.mark.parametrize("worker_count", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_listed_shapes_need_no_compilation_after_start_up(tmp_path, worker_count):
    (model,) = read_models(tmp_path, STEM)
    with Server("--models", tmp_path / "models.toml", "--workers", worker_count) as server:
        compile_count = server.get_metric("kernel_compiles_total")
        assert compile_count > len(model.shapes) * worker_count
        with triton.InferenceServerClient(server.address) as client:
            for shape in model.shapes:
                x = create_random_tensor(0, shape, "float32")
                for _ in range(100):  # Enough to trigger every specialization.
                    y = client.infer("stem", create_inputs(x=x)).as_numpy("y")
                np.testing.assert_array_equal(y, poolserve.pool(x, STEM_LAYER))
        time.sleep(1)  # Longer than a background compilation.
        assert server.get_metric("kernel_compiles_total") == compile_count


def test_first_call_with_nan_needs_no_compilation(tmp_path):
    router = DeviceRouter(CpuBackend(1))
    (model,) = read_models(
        tmp_path,
        STEM.replace("caffe", "torch")
        .replace("Pooling", "max_pool2d")
        .replace('pool = "MAX",', ""),
    )
    job = model.create_jobs()[0]
    compile_job(router, job)
    compile_count = router.cpu.kernels.compile_count
    tensors = [np.full(spec.shape, np.nan, np.float32) for spec in job.inputs + job.outputs]
    router.run([(job, tensors)], job.nbytes)
    assert router.cpu.kernels.compile_count == compile_count


def test_unpooling_whose_plane_has_one_element_compiles(tmp_path):
    text = 'models.unpool = { system = "torch", op = "max_unpool1d", params.kernel_size = 1, '
    (model,) = read_models(tmp_path, text + "shapes = [[1, 2, 1]] }")
    router, (job,) = DeviceRouter(CpuBackend(1)), model.create_jobs()
    compile_job(router, job)
    assert job.outputs[0].name == "x" and router.cpu.get_program(job).is_final


def test_gpu_kernel_is_compiled_for_a_job_below_the_gpu_threshold(tmp_path):
    router = DeviceRouter(CpuBackend(1), gpu=GpuBackend(FakeCudaDriver()))
    router.gpu_threshold_bytes = 1 << 20
    (model,) = read_models(tmp_path, SUM)
    compile_job(router, *model.create_jobs())
    assert router.gpu.kernels.compile_count == 1


def test_masked_model_requires_its_mask(client):
    x, mask = np.array([[[1], [9]]], np.float32), np.array([[True, False]])
    assert client.infer("masked_mean", create_inputs(x=x, mask=mask)).as_numpy("y").item() == 1
    with pytest.raises(triton.InferenceServerException, match=r"inputs=\['x'\]: must include mask"):
        client.infer("masked_mean", create_inputs(x=x))


def test_metadata_has_the_sizes_that_the_listed_shapes_share(client):
    metadata = client.get_model_metadata("stem")
    assert (metadata.inputs[0].shape, metadata.outputs[0].shape) == (
        [-1, 4, -1, 16],
        [-1, 4, -1, 8],
    )
    assert client.get_model_config("text/argmin", as_json=True)["config"]["output"] == [
        {"name": "y", "data_type": "TYPE_FP16", "dims": ["2", "1", "8"]},
        {"name": "indices", "data_type": "TYPE_INT64", "dims": ["2", "1", "8"]},
    ]
    names = [model.name for model in client.get_model_repository_index().models]
    assert names[:2] == ["stem", "text/argmin"]


def test_operation_selects_the_default_outputs(client):
    x = np.random.default_rng(0).permutation(80).reshape(2, 5, 8).astype(np.float16)
    result = client.infer("text/argmin", create_inputs(x=x))
    np.testing.assert_array_equal(result.as_numpy("y"), x.min(axis=1, keepdims=True))
    np.testing.assert_array_equal(result.as_numpy("indices"), x.argmin(axis=1, keepdims=True))


def test_integer_sum_has_an_int64_output(client):
    assert client.get_model_metadata("sum").outputs[0].datatype == "INT64"
    y = client.infer("sum", create_inputs(x=np.full((1, 2, 4), 100, np.int8))).as_numpy("y")
    np.testing.assert_array_equal(y, np.full((1, 2, 1), 400, np.int64), strict=True)


def test_model_accepts_other_shapes_but_no_parameters(client):
    x = create_random_tensor(0, (3, 2, 7, 9), "float64")
    y = client.infer("stem", create_inputs(x=x), priority=1).as_numpy("y")
    np.testing.assert_array_equal(y, poolserve.pool(x, STEM_LAYER))
    with pytest.raises(triton.InferenceServerException, match=r"stride=1: .* fixed parameters"):
        client.infer("stem", create_inputs(x=x), parameters={"stride": 1})


def test_byte_order_mark_crlf_and_letter_case_do_not_matter(tmp_path):
    text = "\ufeff" + STEM.replace("\n", "\r\n").replace("caffe", "Caffe").replace("float", "Float")
    assert read_models(tmp_path, text) == read_models(tmp_path, STEM)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (STEM.replace("shapes", "shape"), "'stem': .*key 'shape': did you mean shapes"),
        (STEM.replace("shapes", "#"), "'stem': .*requires the key 'shapes'"),
        (STEM.replace("op =", "#"), "'stem': .*requires the key 'op'"),
        (STEM.replace("caffe", "cafe"), "'stem': system='cafe': did you mean caffe"),
        (STEM.replace('"Pooling"', "3"), "'stem': op=3"),
        (STEM.replace("stride", "strides"), "'stem': .*no parameter 'strides'"),
        (STEM.replace("stride = 2", "stride = 0"), "'stem': .*stride=0"),
        (STEM.replace("stride = 2", "stride = 2024-01-01"), "'stem': stride="),
        (STEM.replace("params =", "params = 1 #"), "'stem': params=1: must be a table"),
        (STEM.replace("shapes =", "shapes = [1, 4, 8, 8] #"), "'stem': shapes=1: each item"),
        (STEM.replace("shapes =", "shapes = [] #"), r"'stem': shapes=\[\]"),
        (STEM.replace("[1, 4,", "[-1, 4,"), "'stem': shapes=-1"),
        (STEM.replace("[1, 4,", "[1, 1, 1, 4,"), r"'stem': with \[1, 1, 1, 4, 16, 16\] of shapes"),
        (STEM.replace("[1, 4,", "[9999999, 4,"), "'stem': .* of shapes .*--max-tensor-bytes"),
        (STEM.replace("float32", "flaot32"), "'stem': dtypes: .*did you mean float32"),
        (STEM.replace('["float32"]', '"float32"'), "'stem': dtypes='float32': must be a list"),
        (STEM + 'operation = "pool_backward"', "'stem': operation='pool_backward'"),
        (STEM + 'pooling = { reduction = "max" }', "'stem': system=.*combined with pooling"),
        (STEM + ARGMIN.replace("layout", "format"), "'text/argmin': pooling .*key 'format'"),
        (ARGMIN.replace('"min"', '"average"'), "'text/argmin': .*reduction='average'"),
        (ARGMIN.replace("}", ", quantization = { scale = 1 } }"), "quantization .*key 'scale'"),
        (STEM.replace(".stem", '."caffe.pooling"'), "'caffe.pooling': the name is taken"),
        (STEM.replace(".stem", '."a\\nb"'), r"'a\\nb': a name is"),
        (STEM.replace("models.", ""), "the file has the unknown key 'stem'"),
        (STEM.replace("[models.stem]", "[[models]]"), "models=.*must be a table"),
        ("models.stem = 1", "'stem': the entry=1: must be a table"),
        ("", "the file requires the key 'models'"),
        (STEM + STEM, r"not valid TOML.*stem.*line 9"),
        (STEM + "# \udce9", "not valid TOML in UTF-8"),
    ],
    ids=lambda value: "" if "[models" in value else value,
)
def test_error_names_the_entry_and_the_key(tmp_path, text, expected_message):
    with pytest.raises(poolserve.InvalidArgumentError, match=expected_message):
        read_models(tmp_path, text)


def test_model_file_of_the_manual_is_valid(tmp_path):
    models = read_models(tmp_path, MANUAL_MODEL_FILE_TEXT)
    assert [model.name for model in models] == ["stem", "token_mean"]


def test_invalid_file_stops_start_up_with_the_documented_line(tmp_path):
    (tmp_path / "models.toml").write_text(STEM.replace("shapes", "shape"))
    command = [*POOLSERVE_COMMAND, "serve", *EPHEMERAL_PORT_FLAGS, "--models", "models.toml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"```text\n{result.stderr}```" in MANUAL_TEXT
