"""The operations, run in this process."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from poolserve_client.arrays import as_dense_array, as_host_array, as_output_array, prepare_outputs
from poolserve_client.core.dtypes import DTYPE_NAMES, Array
from poolserve_client.core.errors import make_invalid_argument_error
from poolserve_client.job import SIGNATURES, Device, Job, Operation, Pooling
from poolserve_client.layers import as_pooling
from poolserve_client.operations import CallOptions, Operations, prepare_call

from .engine.backend import FastPath
from .engine.cpu import CpuBackend
from .engine.cpu_fast_path import create_fast_path
from .engine.cuda import CudaDriver, get_current_gpu
from .engine.device_router import DeviceRouter
from .engine.dynamic_shapes import DynamicShapePath
from .engine.gpu import GpuBackend
from .engine.memory_order import find_memory_order

MAX_FAST_PATHS = 256
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


class Local(Operations[Any, tuple[Any, Any]]):
    """Host arrays are pooled on the CPU unless `device="cuda"`; CUDA arrays, where they are.

    On a small tensor, validation and the kernel lookup take longer than the kernel. So a call that
    repeats an earlier one's options and array signatures takes a cached fast path.
    """

    def __init__(self, get_gpu: Callable[[int], GpuBackend] | None = None) -> None:
        self._get_gpu = get_gpu or _open_gpu
        self._fast_paths: dict[Hashable, FastPath] = {}
        self._get_dynamic_path = functools.lru_cache(MAX_FAST_PATHS)(self._create_dynamic_path)
        self._signature_getters: dict[type, Callable[[Any], Hashable]] = {
            np.ndarray: operator.attrgetter("shape", "strides", "dtype")
        }

    @functools.cached_property
    def cpu(self) -> CpuBackend:
        cpu = CpuBackend()
        cpu.register_fork_handlers()
        return cpu

    @functools.cached_property
    def _cpu_router(self) -> DeviceRouter:
        return DeviceRouter(self.cpu)

    def get_gpu(self, ordinal: int | None = None) -> GpuBackend:
        """Return the backend of the GPU `ordinal`, or of the current one."""
        return self._get_gpu(get_current_gpu() if ordinal is None else ordinal)

    def pool_many(self, xs: Iterable[Any], pooling: Pooling, *, device: str = "auto") -> list[Any]:
        """Return the result of `pool` for each tensor in `xs`, in order."""
        return [self.pool(x, pooling, device=device) for x in xs]

    def _run(self, options: CallOptions, values: tuple[Any, ...], out: Any) -> Any:
        x = values[0]
        key: Hashable = None
        try:
            if type(x) is not np.ndarray or len(values) > 1:
                key = self._get_fast_path_key(options, values, out)
            elif out is None:  # The most common calls are written out.
                key = options, x.shape, x.strides, x.dtype
            elif type(out) is np.ndarray:
                key = options, x.shape, x.strides, x.dtype, out.shape, out.strides, out.dtype
            fast_path = self._fast_paths.get(key)
        except (TypeError, RuntimeError):  # An unhashable option, or a tensor without strides.
            key = fast_path = None
        if fast_path and (result := fast_path(values, out)) is not None:
            return result
        if not isinstance(options[1], Pooling):  # A framework's object may change, so it is no key.
            return self._run(
                (options[0], as_pooling("pooling", options[1]), *options[2:]), values, out
            )
        if key and not fast_path and out is None and type(x) is np.ndarray and x.flags.c_contiguous:
            dynamic_path = self._get_dynamic_path(options, x.dtype, x.ndim)
            if dynamic_path and (result := dynamic_path.run(x)) is not None:
                return result
        ordinal = _get_gpu_ordinal(x)
        if ordinal is None and any(map(_needs_import, (*values, out))):
            return self._run_imported(options, values, out)
        if ordinal is None:
            result, fast_path = self._run_on_host(options, values, out)
        else:
            result, fast_path = self._run_resident(ordinal, options, values, out)
            key = fast_path and self._get_fast_path_key(options, values, out)
        if key and fast_path:
            if len(self._fast_paths) >= MAX_FAST_PATHS:
                self._fast_paths.clear()
            self._fast_paths[key] = fast_path
        return result

    def _get_fast_path_key(
        self, options: CallOptions, values: tuple[Any, ...], out: Any
    ) -> Hashable:
        """Return everything that validation reads from a call, or None if it has no fast path."""
        first = values[0]
        array_type = type(first)
        if not (get_signature := self._signature_getters.get(array_type)):
            return None
        key: tuple[object, ...] = options, array_type, get_signature(first)
        for array in values[1:] if out is None else (*values[1:], out):
            if type(array) is not array_type:
                return None
            key += (get_signature(array),)
        return key

    def _create_dynamic_path(
        self, options: CallOptions, dtype: np.dtype[Any], rank: int
    ) -> DynamicShapePath | None:
        operation, pooling, _, device = options
        is_plain = operation is Operation.POOL and device in (Device.AUTO, Device.CPU)
        if is_plain and dtype in DTYPE_NAMES:
            return DynamicShapePath(self.cpu, pooling, DTYPE_NAMES[dtype])
        return None

    def _run_imported(self, options: CallOptions, values: tuple[Any, ...], out: Any) -> Any:
        """Run a call on NumPy views of host tensors, so that it can take their fast path."""
        arrays = tuple(map(as_host_array, SIGNATURES[options[0]][0], values))
        result = self._run(
            options, arrays, as_host_array("out", out) if _needs_import(out) else out
        )
        return result if out is None else out

    def _run_on_host(
        self, options: CallOptions, values: Sequence[Any], out: Any
    ) -> tuple[Any, FastPath | None]:
        job, arrays = prepare_call(options, values, as_host_array)
        order = find_memory_order(job, arrays[0])
        if order.axes:
            target = None if out is None else order.to_memory_order(as_output_array(job, out))
            result = self._execute(order.job, tuple(map(order.to_memory_order, arrays)), target)
            result = order.create_result(result) if out is None else out
        else:
            result = self._execute(job, tuple(arrays), out)
        is_on_cpu = job.device is not Device.CUDA
        return result, create_fast_path(self.cpu, order, arrays, out) if is_on_cpu else None

    def _execute(self, job: Job, inputs: tuple[Array, ...], out: Any) -> Any:
        dense_inputs = list(map(as_dense_array, job.inputs, inputs))
        outputs, get_result = prepare_outputs(job, dense_inputs, out)
        router = self._cpu_router
        if job.device is Device.CUDA and job.is_nonempty:
            router = DeviceRouter(self.cpu, gpu=self.get_gpu())
        router.run([(job, [*dense_inputs, *outputs])], job.nbytes)
        return get_result()

    def _run_resident(
        self, ordinal: int, options: CallOptions, values: Sequence[Any], out: Any
    ) -> tuple[Any, FastPath | None]:
        others = list(zip(SIGNATURES[options[0]][0], values, strict=True))[1:]
        for field, array in others if out is None else [*others, ("out", out)]:
            if _get_gpu_ordinal(array) != ordinal:
                reason = f"must be on the same device as the input, which is GPU {ordinal}"
                raise make_invalid_argument_error(field, type(array).__name__, reason)
        runner, array_type = self._get_gpu(ordinal).resident, type(values[0])
        if adapter := runner.find_adapter(array_type):
            self._signature_getters[array_type] = adapter.get_signature
        return runner.run(options, values, out)


def _needs_import(value: Any) -> bool:
    return type(value) is not np.ndarray and hasattr(value, "__dlpack__")


def _get_gpu_ordinal(value: Any) -> int | None:
    is_on_host = type(value) is np.ndarray or getattr(value, "is_cuda", None) is False  # PyTorch's.
    if is_on_host or not hasattr(value, "__dlpack_device__"):
        return None
    kind, ordinal = value.__dlpack_device__()
    return int(ordinal) if kind in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED) else None


@functools.cache
def _open_gpu(ordinal: int) -> GpuBackend:
    return GpuBackend(CudaDriver(ordinal))
