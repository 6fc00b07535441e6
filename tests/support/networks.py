"""One small network in four formats, each as a list of replaceable stages.

A port writes its stages to a file, replaces a stage by the printed code of a fix, and runs the file
in its real framework. Stage `i` is named `pool{i}`.
"""

SHAPE = (1, 2, 24, 24)


class TorchPort:
    suffix = ".pt2"

    def __init__(self, stages):
        """Each stage is the source code of a torch.nn module."""
        import torch

        self.model = torch.nn.Sequential()
        for index, stage in enumerate(stages):
            self.model.add_module(f"pool{index}", eval(stage, vars(torch.nn).copy()))

    def save(self, path):
        import torch

        torch.export.save(torch.export.export(self.model, (torch.ones(SHAPE),)), path)

    def apply_fix(self, index, code):
        import torch

        exec(code, {"torch": torch, "model": self.model})

    def run(self, path, x):
        import torch

        return self.model(torch.from_numpy(x)).numpy()


class OnnxPort:
    suffix = ".onnx"

    def __init__(self, stages):
        """Each stage is an op type with its attributes."""
        from onnx import helper

        self.names = ["image", *(f"out{index}" for index in range(len(stages)))]
        self.stages = [
            [helper.make_node(op, [self.names[i]], [self.names[i + 1]], f"pool{i}", **attributes)]
            for i, (op, attributes) in enumerate(stages)
        ]

    def save(self, path):
        import onnx
        from onnx import helper

        x = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, SHAPE)
        y = helper.make_tensor_value_info(self.names[-1], onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph([n for stage in self.stages for n in stage], "graph", [x], [y])
        opsets = [helper.make_opsetid("", 22)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)

    def apply_fix(self, index, code):
        import onnx

        namespace = {"onnx": onnx}
        exec(code if "nodes = " in code else f"nodes = [{code}\n]", namespace)
        self.stages[index] = namespace["nodes"]

    def run(self, path, x):
        import onnxruntime

        return onnxruntime.InferenceSession(path).run(None, {"image": x})[0]


class CaffePort:
    suffix = ".prototxt"
    run = None  # Caffe has no package for this version of Python.

    def __init__(self, stages):
        """Each stage is the text of a `pooling_param`."""
        names = ["data", *(f"pool{index}" for index in range(len(stages)))]
        self.stages = [
            f'layer {{ name: "{top}" type: "Pooling" bottom: "{bottom}" top: "{top}"\n'
            f"  pooling_param {{ {stage} }} }}"
            for bottom, top, stage in zip(names, names[1:], stages, strict=False)
        ]

    def save(self, path):
        header = f'input: "data" input_shape {{ dim: {list(SHAPE)} }}'
        path.write_text("\n".join([header, *self.stages]))

    def apply_fix(self, index, code):
        self.stages[index] = code


class TflitePort:
    suffix = ".tflite"

    def __init__(self, stages):
        """Each stage is a list of (op, window, stride, padding) or of ("PAD", amount, value)."""
        self.stages = [list(map(self._make_operator, stage)) for stage in stages]

    @staticmethod
    def _make_operator(arguments):
        from . import tflite_models

        if arguments[0] != "PAD":
            return tflite_models.make_pool(*arguments)
        _, amount, value = arguments
        paddings = [[0, 0], [amount] * 2, [amount] * 2, [0, 0]]
        return tflite_models.make_operator("PADV2", None, [paddings, float(value)])

    def save(self, path):
        from . import tflite_models

        operators = [operator for stage in self.stages for operator in stage]
        path.write_bytes(tflite_models.build_model(operators, (1, *SHAPE[2:], SHAPE[1])))

    def apply_fix(self, index, code):
        from . import tflite_models

        self.stages[index] = tflite_models.parse_operators(code)

    def run(self, path, x):
        from . import tflite_models

        y = tflite_models.run_model(path.read_bytes(), x.transpose(0, 2, 3, 1))[0]
        return y.transpose(0, 3, 1, 2)
