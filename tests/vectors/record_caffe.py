"""Record golden vectors from Caffe's Pooling layer (CPU, float32).

Install:  micromamba create -n caffe -c conda-forge caffe
          micromamba install -n caffe -c conda-forge opencv=4.2
          micromamba install -n caffe -c conda-forge --no-deps caffe=1.0=py36h3167481_210
          (the package links OpenCV 4.2 without pinning it, and that downgrade removes caffe)
Run:      python record_caffe.py SEED OUT.jsonl.gz

Caffe 1.0 has no ``round_mode``. To add those cases to an existing file, run again with
``--round-mode LABEL`` under a Caffe that has the field; LABEL names that Caffe in "source".

"params" is the layer's ``pooling_param``. "indices" is the optional second top of a MAX layer.
The syntax stays within Python 3.6, which that package build runs on.
"""

import gzip
import json
import os
import random
import signal
import tempfile

import caffe
import numpy as np
from case_format import create_argument_parser, encode_array, write_cases
from random_values import sample_distribution

# (pooling_param, reason)
INVALID_PARAMS = [
    ({}, "no kernel given"),
    ({"kernel_h": 2}, "kernel_h without kernel_w"),
    ({"kernel_size": 2, "kernel_h": 2, "kernel_w": 2}, "both kernel forms given"),
    ({"kernel_size": 0}, "zero kernel"),
    ({"kernel_size": 2, "stride": 0}, "zero stride"),
    ({"kernel_size": 2, "pad": 2}, "pad not below kernel"),
    ({"kernel_h": 3, "kernel_w": 1, "pad": 1}, "pad not below kernel"),
    ({"kernel_size": 2, "pad_h": 1}, "pad_h without pad_w"),
    ({"kernel_size": 2, "pad": 0, "pad_h": 1, "pad_w": 1}, "both pad forms given"),
    ({"kernel_size": 2, "stride_w": 2}, "stride_w without stride_h"),
    ({"kernel_size": 2, "stride": 1, "stride_h": 1, "stride_w": 1}, "both stride forms given"),
    ({"global_pooling": True, "kernel_size": 2}, "global pooling with a kernel"),
    ({"global_pooling": True, "stride": 2}, "global pooling with a stride"),
    ({"global_pooling": True, "pad": 1}, "global pooling with padding"),
    ({"pool": "STOCHASTIC", "kernel_size": 2}, "stochastic pooling has no CPU form"),
]


def generate_spec(rng):
    """Return a pooling_param, an input shape, and the reason to record if Caffe rejects them."""
    shape = [rng.choice([1, 1, 2]), rng.choice([1, 2, 3]), rng.randint(1, 8), rng.randint(1, 8)]
    params = rng.choice([{}, {"pool": "MAX"}, {"pool": "AVE"}, {"pool": "AVE"}])
    if rng.random() < 0.06:
        return dict(params, global_pooling=True), shape, "unexpected"
    kernel = [rng.randint(1, min(5, size + 1)) for size in shape[2:]]
    if rng.random() < 0.3:
        kernel = [min(kernel) + rng.randint(0, 1)] * 2
    stride = [rng.choice([1, 2, 2, 3, 3, 4]) for _ in kernel]
    pad = [rng.randrange(size) for size in kernel] if rng.random() < 0.65 else [0, 0]
    for name, square_field, (height, width), default in (
        ("kernel", "kernel_size", kernel, None),
        ("stride", "stride", stride, 1),
        ("pad", "pad", pad, 0),
    ):
        if height != width or rng.random() < 0.15:
            params.update({name + "_h": height, name + "_w": width})
        elif height != default:
            params[square_field] = height
    return params, shape, "output size below one"


def generate_specs(rng, round_mode):
    for _ in range(80 if round_mode else 165):
        params, shape, reason = generate_spec(rng)
        if round_mode:
            params["round_mode"] = "FLOOR" if rng.random() < 0.85 else "CEIL"
        yield params, shape, reason
    if not round_mode:
        for params, reason in INVALID_PARAMS:
            yield params, [1, 1, rng.randint(3, 5), rng.randint(3, 5)], reason
        yield {"kernel_size": 2}, [2, 4, 4], "input is not 4-D"


def run_layer(params, x, has_indices, grad_seed):
    fields = " ".join(
        "{}: {}".format(key, json.dumps(value).strip('"')) for key, value in params.items()
    )
    dims = " ".join(f"dim: {size}" for size in x.shape)
    second_top = 'top: "mask"' if has_indices else ""
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        file.write(
            "force_backward: true\n"
            f'layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ {dims} }} }} }}\n'
            f'layer {{ name: "p" type: "Pooling" bottom: "x" top: "y" {second_top} '
            f"pooling_param {{ {fields} }} }}\n"
        )
        file.flush()
        net = caffe.Net(file.name, caffe.TEST)
    net.blobs["x"].data[...] = x
    net.forward()
    y = net.blobs["y"].data
    result = {"output": encode_array(y)}
    if has_indices:
        result["indices"] = encode_array(net.blobs["mask"].data)
    # A window with no selected element has index -1, at which backward writes out of bounds.
    if grad_seed is not None and not (y == np.finfo(np.float32).min).any():
        net.blobs["y"].diff[...] = sample_distribution(
            random.Random(grad_seed), list(y.shape), "eighths"
        )
        result["grad_output"] = encode_array(net.blobs["y"].diff)
        net.backward()
        result["grad_input"] = encode_array(net.blobs["x"].diff)
    return result


def run_isolated(params, x, has_indices, grad_seed):
    """Run in a child process, because Caffe aborts on an error. Return {} in that case."""
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        signal.alarm(20)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            with os.fdopen(write_end, "w") as pipe:
                json.dump(run_layer(params, x, has_indices, grad_seed), pipe)
        finally:
            os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end) as pipe:
        text = pipe.read()
    status = os.waitpid(pid, 0)[1]
    if not text and os.WTERMSIG(status) != signal.SIGABRT:
        raise RuntimeError(f"the child neither returned a result nor aborted for {params}")
    return json.loads(text or "{}")


def has_empty_window(params, shape, output_shape):
    for index, axis in enumerate("hw", 2):
        stride = params.get("stride_" + axis, params.get("stride", 1))
        pad = params.get("pad_" + axis, params.get("pad", 0))
        if (output_shape[index] - 1) * stride - pad >= shape[index]:
            return True
    return False


def record_case(rng, source, params, shape, reason):
    distribution = rng.choice(["eighths"] * 6 + ["negative", "ties", "inexact"] * 2 + ["nonfinite"])
    x = sample_distribution(rng, shape, distribution)
    has_indices = params.get("pool", "MAX") == "MAX" and rng.random() < 0.5
    result = run_isolated(
        params, x, has_indices, rng.getrandbits(32) if rng.random() < 0.4 else None
    )
    case = {"source": source, "op": "Pooling", "params": params, "input": encode_array(x)}
    case.update(result or {"error": reason})
    tags = [] if np.isfinite(x).all() else ["nonfinite"]
    if result and has_empty_window(params, shape, result["output"]["shape"]):
        tags.append("empty-window")
    if result and tags:
        case["tags"] = tags
    return case


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--round-mode", metavar="LABEL")
    args = parser.parse_args()
    rng = random.Random(f"{args.seed} {bool(args.round_mode)}")
    source = args.round_mode or f"Caffe {caffe.__version__} (conda-forge, CPU)"
    cases = []
    if args.round_mode:
        with gzip.open(args.output, "rt") as lines:
            cases = [json.loads(line) for line in lines]
    cases += [
        record_case(rng, source, *spec) for spec in generate_specs(rng, bool(args.round_mode))
    ]
    write_cases(args.output, "caffe", cases)


if __name__ == "__main__":
    main()
