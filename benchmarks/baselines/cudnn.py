"""The cuDNN baseline, through the library that PyTorch has loaded."""

import ctypes
import functools

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "bfloat16": 9}
MODES = {"max": 0, "average": 2}
PROPAGATE_NAN = 1


def create_call(case, x, y):
    """Return a cudnnPoolingForward call from tensor `x` to `y`, or None if it lacks the op."""
    is_undilated_pool = case.operation == "pool" and case.dilation == 1 and not case.output_size
    if not (is_undilated_pool and case.reduction in MODES and case.dtype in DATA_TYPES):
        return None
    rank = len(case.shape) - 2
    window = [case.window] * rank if case.window else case.shape[2:]
    unit_axis = [1] * (rank == 1)  # cuDNN requires at least two spatial axes.
    pooling = _create_object("PoolingDescriptor")
    _call_cudnn(
        "SetPoolingNdDescriptor",
        pooling,
        MODES[case.reduction],
        PROPAGATE_NAN,
        rank + len(unit_axis),
        _make_int_array(*window, *unit_axis),
        _make_int_array(*[case.padding if case.window else 0] * rank, 0),
        _make_int_array(*[case.stride] * rank, 1),
    )

    def create_tensor_arguments(array):
        shape, handle = array.shape, _create_object("TensorDescriptor")
        shape = (
            (shape[0], shape[-1], *shape[1:-1], *unit_axis)
            if case.channels_last
            else (*shape, *unit_axis)
        )
        format_and_dtype = int(case.channels_last), DATA_TYPES[case.dtype]
        _call_cudnn(
            "SetTensorNdDescriptorEx",
            handle,
            *format_and_dtype,
            len(shape),
            _make_int_array(*shape),
        )
        return handle, ctypes.c_void_p(array.data_ptr())

    scalar = ctypes.c_double if case.dtype == "float64" else ctypes.c_float
    one, zero = (ctypes.pointer(scalar(value)) for value in (1, 0))
    return functools.partial(
        _call_cudnn,
        "PoolingForward",
        _get_handle(),
        pooling,
        one,
        *create_tensor_arguments(x),
        zero,
        *create_tensor_arguments(y),
    )


@functools.cache
def _load_library():
    return ctypes.CDLL("libcudnn.so.9")


@functools.cache
def _get_handle():
    return _create_object("")


def _call_cudnn(name, *arguments):
    if status := getattr(_load_library(), f"cudnn{name}")(*arguments):
        raise RuntimeError(f"cudnn{name} returned status {status}")


def _create_object(type_name):
    handle = ctypes.c_void_p()
    _call_cudnn(f"Create{type_name}", ctypes.byref(handle))
    return handle


def _make_int_array(*values):
    return (ctypes.c_int * len(values))(*values)
