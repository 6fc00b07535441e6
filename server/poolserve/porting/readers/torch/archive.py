"""The JSON graph and the small constant tensors of a `torch.export` archive."""

import json
import math
import zipfile
from typing import Any

import numpy as np

from poolserve_client.core.dtypes import DTYPES, Array

from ..archives import read_member
from ..common import MAX_CONSTANT_ELEMENTS
from .sizes import get_example_size

Json = dict[str, Any]

# The values of torch._export.serde.schema.ScalarType.
DTYPE_NAMES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    13: "bfloat16",
}
# The graph's name since PyTorch 2.8, and before it.
_PROGRAM_SUFFIXES = ("models/model.json", "serialized_exported_program.json")
# The kinds of input that no training changes: the field with the name, and the directory.
_CONSTANT_KINDS = {
    "tensor_constant": ("tensor_constant_name", "constants"),
    "buffer": ("buffer_name", "weights"),
}


class Archive:
    """An open `.pt2` file. The constructor raises ValueError if it has no exported program."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        name = next((name for name in file.namelist() if name.endswith(_PROGRAM_SUFFIXES)), None)
        if name is None:
            raise ValueError(
                "the archive has no models/model.json: write it with torch.export.save"
            )
        self.graph_module: Json = json.loads(read_member(file, name))["graph_module"]
        self._file, self._root = file, name.removesuffix(_PROGRAM_SUFFIXES[0])
        self._payloads: dict[str, tuple[str, Json]] = {}  # By the tensor's name in the graph.
        for kind, (field, directory) in _CONSTANT_KINDS.items():
            config_name = f"{self._root}data/{directory}/model_{directory}_config.json"
            if config_name not in file.NameToInfo:
                continue
            configs = json.loads(read_member(file, config_name))["config"]
            for spec in self.graph_module["signature"]["input_specs"]:
                if kind in spec and spec[kind][field] in configs:
                    self._payloads[spec[kind]["arg"]["name"]] = (
                        directory,
                        configs[spec[kind][field]],
                    )

    def read_constant(self, name: str) -> Array | None:
        """Return the value of the graph input `name`, if it is a small constant with raw bytes."""
        directory, config = self._payloads.get(name, ("", {}))
        if config.get("use_pickle", True) or config["tensor_meta"]["dtype"] not in DTYPE_NAMES:
            return None
        meta = config["tensor_meta"]
        shape, strides = (
            [int(get_example_size(size)) for size in meta[field]] for field in ("sizes", "strides")
        )
        if not 0 < math.prod(shape) <= MAX_CONSTANT_ELEMENTS:
            return None
        data = read_member(self._file, f"{self._root}data/{directory}/{config['path_name']}")
        dtype = DTYPES[DTYPE_NAMES[meta["dtype"]]]
        offset = int(get_example_size(meta["storage_offset"])) * dtype.itemsize
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, data, offset, byte_strides) if data else None
