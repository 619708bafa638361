"""Small files of each format, and reading them as DATA."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from onnx import TensorProto, helper, numpy_helper, save_model
from PIL import Image
from torch import nn

import feint
from feint.data.files import open_source
from feint.runs.config import data_set


def model(classes=3, names=None, channels=3):
    network = nn.Sequential(nn.Conv2d(channels, 1, 1), nn.Flatten(), nn.Linear(16, classes))
    return feint.Classifier(network, class_names=names)


def write(path, shade=0, size=(4, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade,) * 3).save(path, "PNG")


def read(path, classifier=None, split=None, pixel_range=None, **options):
    (batch,) = data_set(
        open_source(str(path), None, False, split, pixel_range), classifier or model(), **options
    ).batches()
    return batch


def shades(batch):
    return (batch.images[:, 0, 0, 0] * 255).round().int().tolist()


def png(shade):
    Image.new("L", (4, 4), shade).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def shard(path, numbers, labels, names=None, columns=("image", "label")):
    images = [{"bytes": png(number), "path": f"{number}.png" if number % 2 else None} for number in numbers]
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    table = pa.table([pa.array(images, kind), labels], columns)
    features = {columns[0]: {"_type": "Image"}, columns[1]: {"_type": "ClassLabel", "names": names} if names else {}}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path, 70
    )
    return path


def write_onnx(path, model, shape, layout="NCHW", label=False):
    weight, bias = (value.detach().float() for value in model[1].parameters())
    if layout == "NHWC":
        weight = weight.view(-1, *shape[1:]).permute(0, 2, 3, 1).flatten(1)
        shape = [shape[0], *shape[2:], shape[1]]
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w", "b"], ["z"], transB=1),
        helper.make_node("Softmax", ["z"], ["p"]),
        helper.make_node("ArgMax", ["z"], ["label"], axis=1, keepdims=0),
    ]
    outputs = [helper.make_tensor_value_info("label", TensorProto.INT64, shape[:1])]
    outputs += [] if label else [helper.make_tensor_value_info("p", TensorProto.FLOAT, [shape[0], len(bias)])]
    constants = [numpy_helper.from_array(weight.numpy(), "w"), numpy_helper.from_array(bias.numpy(), "b")]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    graph = helper.make_graph(nodes, "linear", inputs, outputs, constants)
    save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
