"""GPT-2 as the ONNX file that Transformers.js loads: one graph for the prompt and for each token,
whose cache comes in as `past_key_values` and goes out, one row longer, as `present`."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Graph:
    def __init__(self):
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []

    def op(self, kind, *operands, results=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        made = [f"t{len(self.nodes)}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(kind, names, made, **attributes))
        return made if results > 1 else made[0]

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype("f4") if values.dtype.kind == "f" else values
        self.constants.append(numpy_helper.from_array(values, f"w{len(self.constants)}"))
        return self.constants[-1].name

    def input(self, name, kind, shape):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name, value, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))


def write_gpt2(weights, config, path):
    """`weights` are by their names in the checkpoint, from `wte.weight` on."""
    graph, heads = Graph(), config["n_head"]
    op, width = graph.op, config["n_embd"] // heads

    def normalized(x, name):
        gain, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return op("LayerNormalization", x, gain, bias, epsilon=config["layer_norm_epsilon"])

    def dense(x, name):
        return op("Add", op("MatMul", x, weights[f"{name}.weight"]), weights[f"{name}.bias"])

    def cached(new, name):
        shape = ["batch", heads, "past", width]
        past = graph.input(f"past_key_values.{name}", TensorProto.FLOAT, shape)
        present = op("Concat", past, new, axis=2)
        graph.output(f"present.{name}", present, ["batch", heads, "total", width])
        return present

    def attention(x, layer):
        parts = op("Split", dense(x, f"h.{layer}.attn.c_attn"), results=3, axis=2, num_outputs=3)
        split = (op("Reshape", part, [0, 0, heads, width]) for part in parts)
        q, k, v = (op("Transpose", part, perm=[0, 2, 1, 3]) for part in split)
        k, v = cached(k, f"{layer}.key"), cached(v, f"{layer}.value")
        scores = op("Div", op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2])), width**0.5)
        mixed = op("MatMul", op("Softmax", op("Add", scores, mask)), v)
        joined = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        return dense(joined, f"h.{layer}.attn.c_proj")

    ids = graph.input("input_ids", TensorProto.INT64, ["batch", "new"])
    seen = graph.input("attention_mask", TensorProto.INT64, ["batch", "total"])
    positions = graph.input("position_ids", TensorProto.INT64, ["batch", "new"])
    new, total = (op("Shape", each, start=1) for each in (ids, seen))
    future = np.triu(np.full([config["n_positions"]] * 2, -1e9), 1)
    corners = ([op("Sub", total, new), [0]], [total, total])
    causal = op("Slice", future, *(op("Concat", *corner, axis=0) for corner in corners))
    hidden = op("Mul", op("Sub", 1.0, op("Cast", seen, to=TensorProto.FLOAT)), -1e9)
    mask = op("Add", op("Unsqueeze", hidden, [1, 2]), causal)

    table = weights["wte.weight"]
    x = op("Add", op("Gather", table, ids), op("Gather", weights["wpe.weight"], positions))
    for layer in range(config["n_layer"]):
        x = op("Add", x, attention(normalized(x, f"h.{layer}.ln_1"), layer))
        wide = dense(normalized(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = op("Add", x, dense(op("Gelu", wide, approximate="tanh"), f"h.{layer}.mlp.c_proj"))
    logits = op("MatMul", normalized(x, "ln_f"), table.T)
    graph.output("logits", logits, ["batch", "new", len(table)])

    whole = helper.make_graph(graph.nodes, "gpt2", graph.inputs, graph.outputs, graph.constants)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(whole, opset_imports=opsets, ir_version=9), path)
