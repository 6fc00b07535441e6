"""The recorders' command line and output format, which README.md describes.

Keep this module compatible with Python 3.6, which the Caffe build requires.
"""

import argparse
import base64
import gzip
import json
from pathlib import Path


def create_argument_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("seed", type=int)
    parser.add_argument("output", type=Path)
    return parser


def encode_bytes(dtype_name, shape, data):
    """Return the JSON object of a tensor whose little-endian, C-order bytes are `data`."""
    return {"dtype": dtype_name, "shape": list(shape), "data": base64.b64encode(data).decode()}


def encode_array(array):
    """Return the JSON object of a NumPy array. The host must be little-endian."""
    return encode_bytes(array.dtype.name, array.shape, array.tobytes())


def record_invalid_case(op, params, encoded_input, reason, run_op, error_types):
    """Return an error case, after checking that `run_op()` raises one of `error_types`."""
    try:
        run_op()
    except error_types:
        return {"op": op, "params": params, "input": encoded_input, "error": reason}
    raise AssertionError(f"{op} accepted invalid params {params}")


def write_cases(path, system, cases):
    """Write `cases` as gzipped JSON lines, with sequential IDs and no timestamp."""
    lines = [
        json.dumps({"id": f"{system}-{index:04d}", **case}, allow_nan=False) + "\n"
        for index, case in enumerate(cases, 1)
    ]
    with path.open("wb") as file, gzip.GzipFile("", "wb", fileobj=file, mtime=0) as archive:
        archive.write("".join(lines).encode())
