"""A network of `networks.py` as an ONNX file, in the ops that PyTorch exports."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Exporter:
    def __init__(self, shape):
        self.shape, self.nodes, self.weights = shape, [], []

    def node(self, kind, *operands, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, values):
        values = np.asarray(values)
        values = np.float32(values) if values.dtype.kind == "f" else values
        self.weights.append(numpy_helper.from_array(np.asarray(values), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def layer(self, op, x, *rest, size=1, stride=1, pad=0, dilation=1, groups=1, heads=1):
        node, window = self.node, {"strides": [stride] * 2, "pads": [pad] * 4}
        match op:
            case "conv":
                return node("Conv", x, *rest, dilations=[dilation] * 2, group=groups, **window)
            case "max_pool" | "average_pool":
                return node(op.title().replace("_", ""), x, kernel_shape=[size] * 2, **window)
            case "dense":
                return node("Add", node("MatMul", x, rest[0]), rest[1])
            case "batch_norm":
                return node("BatchNormalization", x, *rest)
            case "layer_norm":
                return node("LayerNormalization", x, *rest)
            case "concat":
                return node("Concat", x, *rest, axis=1)
            case "upsample":
                nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                return node("Resize", x, "", [1.0, 1.0, 2.0, 2.0], **nearest)
            case "mean":
                return node("Flatten", node("GlobalAveragePool", x))
            case "gate":
                return node("Mul", x, node("Reshape", rest[0], [1, -1, 1, 1]))
            case "relu6":
                return node("Clip", x, 0.0, 6.0)
            case "silu":
                return node("Mul", x, node("Sigmoid", x))
            case "gelu":
                return node("Gelu", x, approximate="tanh")
            case "attention":
                return self._attention(x, *rest, heads)
        return node(op.title(), x, *rest)

    def _attention(self, q, k, v, heads):
        node, (_, length, width) = self.node, self.shape

        def split(x, order):
            return node("Transpose", node("Reshape", x, [1, length, heads, -1]), perm=order)

        scores = node("MatMul", split(q, [0, 2, 1, 3]), split(k, [0, 2, 3, 1]))
        shares = node("Softmax", node("Div", scores, (width / heads) ** 0.5))
        mixed = node("MatMul", shares, split(v, [0, 2, 1, 3]))
        return node("Reshape", node("Transpose", mixed, perm=[0, 2, 1, 3]), self.shape)


def save_onnx(network, path):
    exporter, values = Exporter(network.shape), ["x"]
    for layer in map(dict, network.layers):
        operands = [*(values[n] for n in layer.pop("inputs")), *layer.pop("weights")]
        values.append(exporter.layer(layer.pop("op"), *operands, **layer))
    source = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, network.shape)
    result = helper.make_tensor_value_info(values[-1], onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(exporter.nodes, "network", [source], [result], exporter.weights)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
