from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPERATION_UNSPECIFIED: _ClassVar[Operation]
    OPERATION_POOL: _ClassVar[Operation]
    OPERATION_POOL_WITH_INDICES: _ClassVar[Operation]
    OPERATION_POOL_BACKWARD: _ClassVar[Operation]
    OPERATION_UNPOOL: _ClassVar[Operation]
    OPERATION_UNPOOL_BACKWARD: _ClassVar[Operation]
    OPERATION_POOL_BACKWARD_WITH_INDICES: _ClassVar[Operation]
    OPERATION_POOL_MASKED: _ClassVar[Operation]

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT64: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_BFLOAT16: _ClassVar[DataType]
    DATA_TYPE_INT8: _ClassVar[DataType]
    DATA_TYPE_UINT8: _ClassVar[DataType]
    DATA_TYPE_INT16: _ClassVar[DataType]
    DATA_TYPE_INT32: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]

class Device(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DEVICE_UNSPECIFIED: _ClassVar[Device]
    DEVICE_AUTO: _ClassVar[Device]
    DEVICE_CPU: _ClassVar[Device]
    DEVICE_CUDA: _ClassVar[Device]

class Reduction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REDUCTION_UNSPECIFIED: _ClassVar[Reduction]
    REDUCTION_MAX: _ClassVar[Reduction]
    REDUCTION_AVERAGE: _ClassVar[Reduction]
    REDUCTION_L2: _ClassVar[Reduction]
    REDUCTION_LP: _ClassVar[Reduction]
    REDUCTION_POWER_MEAN: _ClassVar[Reduction]
    REDUCTION_MIN: _ClassVar[Reduction]
    REDUCTION_SUM: _ClassVar[Reduction]

class Layout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LAYOUT_UNSPECIFIED: _ClassVar[Layout]
    LAYOUT_CHANNELS_FIRST: _ClassVar[Layout]
    LAYOUT_CHANNELS_LAST: _ClassVar[Layout]
    LAYOUT_NCW: _ClassVar[Layout]
    LAYOUT_NCHW: _ClassVar[Layout]
    LAYOUT_NCDHW: _ClassVar[Layout]
    LAYOUT_NWC: _ClassVar[Layout]
    LAYOUT_NHWC: _ClassVar[Layout]
    LAYOUT_NDHWC: _ClassVar[Layout]
    LAYOUT_CW: _ClassVar[Layout]
    LAYOUT_CHW: _ClassVar[Layout]
    LAYOUT_CDHW: _ClassVar[Layout]
    LAYOUT_WC: _ClassVar[Layout]
    LAYOUT_HWC: _ClassVar[Layout]
    LAYOUT_DHWC: _ClassVar[Layout]

class AutoPadding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    AUTO_PADDING_UNSPECIFIED: _ClassVar[AutoPadding]
    AUTO_PADDING_SAME: _ClassVar[AutoPadding]
    AUTO_PADDING_SAME_LOWER: _ClassVar[AutoPadding]

class Rounding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROUNDING_UNSPECIFIED: _ClassVar[Rounding]
    ROUNDING_FLOOR: _ClassVar[Rounding]
    ROUNDING_CEIL: _ClassVar[Rounding]

class NanRule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NAN_RULE_UNSPECIFIED: _ClassVar[NanRule]
    NAN_RULE_PROPAGATE: _ClassVar[NanRule]
    NAN_RULE_IGNORE: _ClassVar[NanRule]

class Accumulator(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACCUMULATOR_UNSPECIFIED: _ClassVar[Accumulator]
    ACCUMULATOR_ACCURATE: _ClassVar[Accumulator]
    ACCUMULATOR_FLOAT16_SUM: _ClassVar[Accumulator]
    ACCUMULATOR_FLOAT16: _ClassVar[Accumulator]

class IntegerRounding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INTEGER_ROUNDING_UNSPECIFIED: _ClassVar[IntegerRounding]
    INTEGER_ROUNDING_NEAREST: _ClassVar[IntegerRounding]
    INTEGER_ROUNDING_TOWARD_ZERO: _ClassVar[IntegerRounding]
    INTEGER_ROUNDING_FIXED_POINT: _ClassVar[IntegerRounding]

class IndexSpace(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INDEX_SPACE_UNSPECIFIED: _ClassVar[IndexSpace]
    INDEX_SPACE_PLANE: _ClassVar[IndexSpace]
    INDEX_SPACE_SAMPLE: _ClassVar[IndexSpace]
    INDEX_SPACE_TENSOR: _ClassVar[IndexSpace]
    INDEX_SPACE_TENSOR_COLUMN_MAJOR: _ClassVar[IndexSpace]
    INDEX_SPACE_WINDOW: _ClassVar[IndexSpace]

class Gradient(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GRADIENT_UNSPECIFIED: _ClassVar[Gradient]
    GRADIENT_STANDARD: _ClassVar[Gradient]
    GRADIENT_ALL_TIES: _ClassVar[Gradient]
    GRADIENT_UNGUARDED: _ClassVar[Gradient]
OPERATION_UNSPECIFIED: Operation
OPERATION_POOL: Operation
OPERATION_POOL_WITH_INDICES: Operation
OPERATION_POOL_BACKWARD: Operation
OPERATION_UNPOOL: Operation
OPERATION_UNPOOL_BACKWARD: Operation
OPERATION_POOL_BACKWARD_WITH_INDICES: Operation
OPERATION_POOL_MASKED: Operation
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_INT16: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DEVICE_UNSPECIFIED: Device
DEVICE_AUTO: Device
DEVICE_CPU: Device
DEVICE_CUDA: Device
REDUCTION_UNSPECIFIED: Reduction
REDUCTION_MAX: Reduction
REDUCTION_AVERAGE: Reduction
REDUCTION_L2: Reduction
REDUCTION_LP: Reduction
REDUCTION_POWER_MEAN: Reduction
REDUCTION_MIN: Reduction
REDUCTION_SUM: Reduction
LAYOUT_UNSPECIFIED: Layout
LAYOUT_CHANNELS_FIRST: Layout
LAYOUT_CHANNELS_LAST: Layout
LAYOUT_NCW: Layout
LAYOUT_NCHW: Layout
LAYOUT_NCDHW: Layout
LAYOUT_NWC: Layout
LAYOUT_NHWC: Layout
LAYOUT_NDHWC: Layout
LAYOUT_CW: Layout
LAYOUT_CHW: Layout
LAYOUT_CDHW: Layout
LAYOUT_WC: Layout
LAYOUT_HWC: Layout
LAYOUT_DHWC: Layout
AUTO_PADDING_UNSPECIFIED: AutoPadding
AUTO_PADDING_SAME: AutoPadding
AUTO_PADDING_SAME_LOWER: AutoPadding
ROUNDING_UNSPECIFIED: Rounding
ROUNDING_FLOOR: Rounding
ROUNDING_CEIL: Rounding
NAN_RULE_UNSPECIFIED: NanRule
NAN_RULE_PROPAGATE: NanRule
NAN_RULE_IGNORE: NanRule
ACCUMULATOR_UNSPECIFIED: Accumulator
ACCUMULATOR_ACCURATE: Accumulator
ACCUMULATOR_FLOAT16_SUM: Accumulator
ACCUMULATOR_FLOAT16: Accumulator
INTEGER_ROUNDING_UNSPECIFIED: IntegerRounding
INTEGER_ROUNDING_NEAREST: IntegerRounding
INTEGER_ROUNDING_TOWARD_ZERO: IntegerRounding
INTEGER_ROUNDING_FIXED_POINT: IntegerRounding
INDEX_SPACE_UNSPECIFIED: IndexSpace
INDEX_SPACE_PLANE: IndexSpace
INDEX_SPACE_SAMPLE: IndexSpace
INDEX_SPACE_TENSOR: IndexSpace
INDEX_SPACE_TENSOR_COLUMN_MAJOR: IndexSpace
INDEX_SPACE_WINDOW: IndexSpace
GRADIENT_UNSPECIFIED: Gradient
GRADIENT_STANDARD: Gradient
GRADIENT_ALL_TIES: Gradient
GRADIENT_UNGUARDED: Gradient

class PoolRequest(_message.Message):
    __slots__ = ("data", "shape", "dtype", "pooling", "layer", "operation", "second_data", "other_shape", "device")
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    SECOND_DATA_FIELD_NUMBER: _ClassVar[int]
    OTHER_SHAPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: DataType
    pooling: Pooling
    layer: Layer
    operation: Operation
    second_data: bytes
    other_shape: _containers.RepeatedScalarFieldContainer[int]
    device: Device
    def __init__(self, data: _Optional[bytes] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., layer: _Optional[_Union[Layer, _Mapping]] = ..., operation: _Optional[_Union[Operation, str]] = ..., second_data: _Optional[bytes] = ..., other_shape: _Optional[_Iterable[int]] = ..., device: _Optional[_Union[Device, str]] = ...) -> None: ...

class PoolResponse(_message.Message):
    __slots__ = ("data", "shape", "dtype", "indices", "device", "batch_size", "queue_seconds", "compute_seconds")
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: DataType
    indices: bytes
    device: Device
    batch_size: int
    queue_seconds: float
    compute_seconds: float
    def __init__(self, data: _Optional[bytes] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., indices: _Optional[bytes] = ..., device: _Optional[_Union[Device, str]] = ..., batch_size: _Optional[int] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("system", "op", "params")
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    system: str
    op: str
    params: _struct_pb2.Struct
    def __init__(self, system: _Optional[str] = ..., op: _Optional[str] = ..., params: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("reduction", "layout", "window", "stride", "dilation", "padding", "auto_padding", "rounding", "output_size", "keep_dims", "count_padding", "divisor", "gain", "p", "signed_powers", "nan", "initial", "empty", "accumulator", "integer_rounding", "quantization", "clamp", "index_space", "missing_index", "gradient")
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    DILATION_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    AUTO_PADDING_FIELD_NUMBER: _ClassVar[int]
    ROUNDING_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SIZE_FIELD_NUMBER: _ClassVar[int]
    KEEP_DIMS_FIELD_NUMBER: _ClassVar[int]
    COUNT_PADDING_FIELD_NUMBER: _ClassVar[int]
    DIVISOR_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    P_FIELD_NUMBER: _ClassVar[int]
    SIGNED_POWERS_FIELD_NUMBER: _ClassVar[int]
    NAN_FIELD_NUMBER: _ClassVar[int]
    INITIAL_FIELD_NUMBER: _ClassVar[int]
    EMPTY_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATOR_FIELD_NUMBER: _ClassVar[int]
    INTEGER_ROUNDING_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    CLAMP_FIELD_NUMBER: _ClassVar[int]
    INDEX_SPACE_FIELD_NUMBER: _ClassVar[int]
    MISSING_INDEX_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    reduction: Reduction
    layout: Layout
    window: _containers.RepeatedScalarFieldContainer[int]
    stride: _containers.RepeatedScalarFieldContainer[int]
    dilation: _containers.RepeatedScalarFieldContainer[int]
    padding: _containers.RepeatedCompositeFieldContainer[Padding]
    auto_padding: AutoPadding
    rounding: Rounding
    output_size: _containers.RepeatedScalarFieldContainer[int]
    keep_dims: bool
    count_padding: bool
    divisor: int
    gain: float
    p: float
    signed_powers: bool
    nan: NanRule
    initial: Number
    empty: Number
    accumulator: Accumulator
    integer_rounding: IntegerRounding
    quantization: Quantization
    clamp: _containers.RepeatedCompositeFieldContainer[Number]
    index_space: IndexSpace
    missing_index: int
    gradient: Gradient
    def __init__(self, reduction: _Optional[_Union[Reduction, str]] = ..., layout: _Optional[_Union[Layout, str]] = ..., window: _Optional[_Iterable[int]] = ..., stride: _Optional[_Iterable[int]] = ..., dilation: _Optional[_Iterable[int]] = ..., padding: _Optional[_Iterable[_Union[Padding, _Mapping]]] = ..., auto_padding: _Optional[_Union[AutoPadding, str]] = ..., rounding: _Optional[_Union[Rounding, str]] = ..., output_size: _Optional[_Iterable[int]] = ..., keep_dims: bool = ..., count_padding: bool = ..., divisor: _Optional[int] = ..., gain: _Optional[float] = ..., p: _Optional[float] = ..., signed_powers: bool = ..., nan: _Optional[_Union[NanRule, str]] = ..., initial: _Optional[_Union[Number, _Mapping]] = ..., empty: _Optional[_Union[Number, _Mapping]] = ..., accumulator: _Optional[_Union[Accumulator, str]] = ..., integer_rounding: _Optional[_Union[IntegerRounding, str]] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ..., clamp: _Optional[_Iterable[_Union[Number, _Mapping]]] = ..., index_space: _Optional[_Union[IndexSpace, str]] = ..., missing_index: _Optional[int] = ..., gradient: _Optional[_Union[Gradient, str]] = ...) -> None: ...

class Padding(_message.Message):
    __slots__ = ("before", "after")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    before: int
    after: int
    def __init__(self, before: _Optional[int] = ..., after: _Optional[int] = ...) -> None: ...

class Number(_message.Message):
    __slots__ = ("real", "integer")
    REAL_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    real: float
    integer: int
    def __init__(self, real: _Optional[float] = ..., integer: _Optional[int] = ...) -> None: ...

class Quantization(_message.Message):
    __slots__ = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")
    INPUT_SCALE_FIELD_NUMBER: _ClassVar[int]
    INPUT_ZERO_POINT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SCALE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_ZERO_POINT_FIELD_NUMBER: _ClassVar[int]
    input_scale: float
    input_zero_point: int
    output_scale: float
    output_zero_point: int
    def __init__(self, input_scale: _Optional[float] = ..., input_zero_point: _Optional[int] = ..., output_scale: _Optional[float] = ..., output_zero_point: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message", "field", "retryable")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    RETRYABLE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    field: str
    retryable: bool
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., field: _Optional[str] = ..., retryable: bool = ...) -> None: ...

class PoolStreamRequest(_message.Message):
    __slots__ = ("payload", "parts", "cancelled_ids", "wants_shared_memory", "wants_heartbeats")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_IDS_FIELD_NUMBER: _ClassVar[int]
    WANTS_SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    WANTS_HEARTBEATS_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    parts: _containers.RepeatedCompositeFieldContainer[CallPart]
    cancelled_ids: _containers.RepeatedScalarFieldContainer[int]
    wants_shared_memory: bool
    wants_heartbeats: bool
    def __init__(self, payload: _Optional[bytes] = ..., parts: _Optional[_Iterable[_Union[CallPart, _Mapping]]] = ..., cancelled_ids: _Optional[_Iterable[int]] = ..., wants_shared_memory: bool = ..., wants_heartbeats: bool = ...) -> None: ...

class CallPart(_message.Message):
    __slots__ = ("id", "payload_bytes", "request", "timeout_seconds", "shared_offsets", "chunk_group_id", "group_elapsed_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARED_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_ELAPSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    payload_bytes: int
    request: bytes
    timeout_seconds: float
    shared_offsets: _containers.RepeatedScalarFieldContainer[int]
    chunk_group_id: int
    group_elapsed_seconds: float
    def __init__(self, id: _Optional[int] = ..., payload_bytes: _Optional[int] = ..., request: _Optional[bytes] = ..., timeout_seconds: _Optional[float] = ..., shared_offsets: _Optional[_Iterable[int]] = ..., chunk_group_id: _Optional[int] = ..., group_elapsed_seconds: _Optional[float] = ...) -> None: ...

class PoolStreamResponse(_message.Message):
    __slots__ = ("payload", "parts", "welcome", "reopen", "draining", "heartbeat")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    REOPEN_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    parts: _containers.RepeatedCompositeFieldContainer[AnswerPart]
    welcome: Welcome
    reopen: bool
    draining: bool
    heartbeat: bool
    def __init__(self, payload: _Optional[bytes] = ..., parts: _Optional[_Iterable[_Union[AnswerPart, _Mapping]]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., reopen: bool = ..., draining: bool = ..., heartbeat: bool = ...) -> None: ...

class AnswerPart(_message.Message):
    __slots__ = ("id", "payload_bytes", "response", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    payload_bytes: int
    response: bytes
    error: Error
    def __init__(self, id: _Optional[int] = ..., payload_bytes: _Optional[int] = ..., response: _Optional[bytes] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("server", "shared_memory", "heartbeat_seconds")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    server: GetServerInfoResponse
    shared_memory: SharedMemoryOffer
    heartbeat_seconds: float
    def __init__(self, server: _Optional[_Union[GetServerInfoResponse, _Mapping]] = ..., shared_memory: _Optional[_Union[SharedMemoryOffer, _Mapping]] = ..., heartbeat_seconds: _Optional[float] = ...) -> None: ...

class SharedMemoryOffer(_message.Message):
    __slots__ = ("socket", "token", "proof")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    socket: str
    token: bytes
    proof: bytes
    def __init__(self, socket: _Optional[str] = ..., token: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class GetOutputShapeRequest(_message.Message):
    __slots__ = ("shape", "dtype", "pooling", "layer")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: DataType
    pooling: Pooling
    layer: Layer
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class GetOutputShapeResponse(_message.Message):
    __slots__ = ("shape",)
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "device", "device_detail", "limits", "instance")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_DETAIL_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: Device
    device_detail: str
    limits: Limits
    instance: str
    def __init__(self, version: _Optional[str] = ..., device: _Optional[_Union[Device, str]] = ..., device_detail: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., instance: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_tensor_bytes", "max_output_bytes", "max_rank", "max_work", "max_streams", "max_shared_bytes", "max_queued_bytes")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_TENSOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_WORK_FIELD_NUMBER: _ClassVar[int]
    MAX_STREAMS_FIELD_NUMBER: _ClassVar[int]
    MAX_SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_tensor_bytes: int
    max_output_bytes: int
    max_rank: int
    max_work: int
    max_streams: int
    max_shared_bytes: int
    max_queued_bytes: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_tensor_bytes: _Optional[int] = ..., max_output_bytes: _Optional[int] = ..., max_rank: _Optional[int] = ..., max_work: _Optional[int] = ..., max_streams: _Optional[int] = ..., max_shared_bytes: _Optional[int] = ..., max_queued_bytes: _Optional[int] = ...) -> None: ...
