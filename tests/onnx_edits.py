"""Editing ONNX models into the forms that exporters give them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def in_front(model, steps, kind=TensorProto.FLOAT, shape=None):
    """Give a model a new input, which goes through some operators. Each has an operand or None, and attributes."""
    graph, value = model.graph, "given"
    for at, (operator, operand, attributes) in enumerate(steps):
        inputs = [value]
        if operand is not None:
            inputs.append(f"operand{at}")
            graph.initializer.append(numpy_helper.from_array(np.float32(operand), inputs[1]))
        value = graph.input[0].name if at == len(steps) - 1 else f"step{at}"
        graph.node.insert(at, helper.make_node(operator, inputs, [value], **attributes))
    shape = shape or [each.dim_value or each.dim_param for each in graph.input[0].type.tensor_type.shape.dim]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("given", kind, shape))
    return model
