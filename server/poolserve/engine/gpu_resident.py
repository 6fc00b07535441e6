"""Runs calls on arrays that are already on a GPU, in order on the caller's stream.

The stream is PyTorch's current one if an argument is a PyTorch tensor, and otherwise CuPy's.
Results are CuPy arrays, so where the two differ, each stream waits for the other. A library whose
stream is unknown gets a call that has completed when it returns.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from poolserve_client.arrays import check_tensor, get_data_pointer
from poolserve_client.core.dtypes import DTYPES
from poolserve_client.core.errors import InvalidArgumentError, make_invalid_argument_error
from poolserve_client.job import Device, Job, TensorSpec
from poolserve_client.operations import CallOptions, prepare_call

from ..kernels.abi import STATUS_BYTES
from ..kernels.spec import GPU_ACCESS_BYTES
from .backend import FastPath, make_bad_index_error
from .cuda import ArrayAdapter, CudaDriver, Stream
from .gpu_program import GpuProgram, Launcher
from .memory_order import MemoryOrder, find_memory_order

_BYTE = np.dtype(np.uint8)


class ResidentRunner:
    def __init__(self, driver: CudaDriver, get_program: Callable[[Job], GpuProgram]) -> None:
        self._driver, self._get_program = driver, get_program
        self.find_adapter = driver.find_adapter
        self._captured_functions: dict[int, Any] = {}  # A graph may launch them at any later time.

    def run(
        self, options: CallOptions, values: Sequence[Any], out: Any
    ) -> tuple[Any, FastPath | None]:
        """Run a call. Return its result, and a fast path for arrays with the same signatures."""
        driver = self._driver
        adapters = [self.find_adapter(type(each)) for each in (*values, out) if each is not None]
        torch_adapter = next((a for a in adapters if a and not a.uses_cupy_stream), None)
        with driver.activate():
            job, arrays = prepare_call(options, values, driver.import_array)
            if job.device is Device.CPU:
                raise make_invalid_argument_error(
                    "device", job.device, "cannot pool an array that is on a GPU"
                )
            order = find_memory_order(job, arrays[0])
            if out is not None:
                arrays.append(driver.import_array("out", out))
                check_tensor(job.outputs[0]._replace(name="out"), arrays[-1])
            arrays = list(map(order.to_memory_order, arrays))
            stream = (torch_adapter or driver).get_current_stream(driver.ordinal)
            has_cupy_arrays = out is None or any(a is not torch_adapter for a in adapters)
            with self._use_stream(stream, has_cupy_arrays) as is_capturing:
                outputs, is_direct = self._run_job(order.job, arrays, stream, is_capturing)
            if None in adapters:
                driver.synchronize(stream)
        result = _create_result(order, outputs) if out is None else out
        adapter = adapters[0]
        if is_direct and adapter and all(each is adapter for each in adapters):
            return result, self._create_fast_path(order, adapter)
        return result, None

    def _run_job(
        self, job: Job, arrays: Sequence[Any], stream: Stream, is_capturing: bool
    ) -> tuple[list[Any], bool]:
        """Run on the inputs and any `out`. Return the outputs, and whether nothing was copied."""
        driver, input_count = self._driver, len(job.inputs)
        inputs, given_outputs = list(arrays[:input_count]), list(arrays[input_count:])
        is_direct = job.is_nonempty
        for index, (tensor, array) in enumerate(zip(job.inputs, arrays, strict=False)):
            if job.is_nonempty and not self._is_dense(tensor, array):
                inputs[index], is_direct = self._create_array(tensor), False
                driver.copy_array(inputs[index], array)
        addresses = list(map(driver.get_address, inputs + given_outputs))
        outputs = given_outputs
        if (
            not outputs
            or not self._is_dense(job.outputs[0], outputs[0])
            or _overlaps(job, addresses)
        ):
            outputs = list(map(self._create_array, job.outputs))
        addresses[input_count:] = map(driver.get_address, outputs)
        if job.is_nonempty:
            self._launch(self._get_launcher(job), addresses, stream, is_capturing)
        elif outputs[0].nbytes:  # The gradient through no windows.
            driver.clear(addresses[input_count], outputs[0].nbytes, stream)
        if given_outputs and outputs is not given_outputs:
            driver.copy_array(given_outputs[0], outputs[0])
            is_direct = False
        return outputs, is_direct

    def _create_fast_path(self, order: MemoryOrder, adapter: ArrayAdapter) -> FastPath:
        driver, job = self._driver, order.job
        launcher, ordinal = self._get_launcher(job), driver.ordinal
        _, get_address, get_stream, mark_written, uses_cupy_stream = adapter
        output_specs = [(tensor.shape, DTYPES[tensor.dtype]) for tensor in job.outputs]
        is_single_launch = not (launcher.temporary_sizes or launcher.checks_indices)

        def allocate_outputs(addresses: list[int]) -> Any:
            outputs = [driver.create_array(*spec) for spec in output_specs]
            addresses += map(driver.get_address, outputs)
            return _create_result(order, outputs)

        def run(values: Sequence[Any], out: Any) -> Any:
            addresses = [*map(get_address, values)]
            if (addresses[0] | addresses[-1]) % GPU_ACCESS_BYTES:
                return None
            if out is not None:
                addresses.append(get_address(out))
                if addresses[-1] % GPU_ACCESS_BYTES or _overlaps(job, addresses):
                    return None
                mark_written(out)
            with driver.activate():
                stream = get_stream(ordinal)
                is_ordered = (
                    uses_cupy_stream
                    or out is not None
                    or stream == driver.get_current_stream(ordinal)
                )
                if is_ordered and is_single_launch and not (stream and driver.is_capturing(stream)):
                    result = allocate_outputs(addresses) if out is None else out
                    launcher.launch(addresses, 0, stream)
                    return result
                with self._use_stream(stream, out is None) as is_capturing:
                    result = allocate_outputs(addresses) if out is None else out
                    self._launch(launcher, addresses, stream, is_capturing)
                    return result

        return run

    @contextlib.contextmanager
    def _use_stream(self, stream: Stream, has_cupy_arrays: bool) -> Iterator[bool]:
        """Run the block on `stream`, in order with CuPy's stream. Yield whether it is capturing."""
        driver = self._driver
        cupy_stream = driver.get_current_stream(driver.ordinal)
        is_capturing = bool(stream) and driver.is_capturing(stream)
        joins_streams = has_cupy_arrays and cupy_stream != stream
        if joins_streams and is_capturing:
            reason = (
                "during PyTorch's CUDA graph capture, out and each input must be PyTorch tensors"
            )
            raise InvalidArgumentError(f"out: {reason}", "out")
        if joins_streams:
            driver.wait_for_stream(stream, cupy_stream)
        with driver.use_stream(stream, is_capturing):
            yield is_capturing
        if joins_streams:
            driver.wait_for_stream(cupy_stream, stream)

    def _launch(
        self, launcher: Launcher, addresses: Sequence[int], stream: Stream, is_capturing: bool
    ) -> None:
        """Launch with temporaries. Outside a graph, wait for the check of any indices."""
        driver = self._driver
        temporaries = [driver.create_array((size,), _BYTE) for size in launcher.temporary_sizes]
        addresses = [*addresses, *map(driver.get_address, temporaries)]
        if is_capturing or not launcher.checks_indices:
            launcher.launch(
                addresses, 0, stream, self._captured_functions if is_capturing else None
            )
            return
        device_status, status = driver.create_array((STATUS_BYTES,), _BYTE), np.zeros(1, np.int64)
        status_address = driver.get_address(device_status)
        driver.clear(status_address, STATUS_BYTES, stream)
        launcher.launch(addresses, status_address, stream)
        driver.copy_to_host(get_data_pointer(status), status_address, STATUS_BYTES, stream)
        driver.synchronize(stream)
        if status[0]:
            raise make_bad_index_error()

    def _get_launcher(self, job: Job) -> Launcher:
        return self._get_program(job).get_launcher(job.batch_size, job.nbytes)

    def _create_array(self, tensor: TensorSpec) -> Any:
        return self._driver.create_array(tensor.shape, DTYPES[tensor.dtype])

    def _is_dense(self, tensor: TensorSpec, array: Any) -> bool:
        """Return whether a kernel can access `array` as `tensor` without a copy."""
        is_aligned = self._driver.get_address(array) % GPU_ACCESS_BYTES == 0
        return is_aligned and array.flags.c_contiguous and array.dtype == DTYPES[tensor.dtype]


def _overlaps(job: Job, addresses: Sequence[int]) -> bool:
    """Return whether the dense output at the last of `addresses` overlaps an input."""
    output_address, output_bytes = addresses[-1], job.outputs[0].nbytes
    for tensor, input_address in zip(job.inputs, addresses):  # noqa: B905
        if -output_bytes < output_address - input_address < tensor.nbytes:
            return True
    return False


def _create_result(order: MemoryOrder, outputs: Sequence[Any]) -> Any:
    return order.create_result(outputs[0] if len(outputs) == 1 else tuple(outputs))
