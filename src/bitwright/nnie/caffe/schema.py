"""The parts of Caffe's protobuf schema that NNIE's layers use, built at run time so that nothing is generated."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is name:type, with * if repeated. Only the binary file needs Caffe's own field numbers, given after =.
_MESSAGES = {
    "Shape": "dim:int64*=1",
    "Blob": "num:int32=1 channels:int32=2 height:int32=3 width:int32=4 data:float*=5 shape:Shape=7"
    " double_data:double*=8",
    "PackedBlob": "data:bytes=5",  # the same bytes as Blob's packed floats, without a Python object for each
    "LayerWeights": "name:bytes=1 type:bytes=2 blobs:Blob*=7",
    "OldLayerWeights": "name:bytes=4 blobs:Blob*=6",
    "Weights": "name:bytes=1 layers:OldLayerWeights*=2 layer:LayerWeights*=100",
    "Net": "name:string input:string* input_shape:Shape* input_dim:int32* force_backward:bool state:Rule"
    " layer:Layer* layers:Rule*",
    "Layer": "name:string type:string bottom:string* top:string* phase:Phase param:Param* include:Rule* exclude:Rule*"
    " loss_weight:float* propagate_down:bool* input_param:Input convolution_param:Convolution pooling_param:Pooling"
    " inner_product_param:InnerProduct eltwise_param:Eltwise concat_param:Concat slice_param:Slice"
    " permute_param:Permute reshape_param:Reshape flatten_param:Flatten relu_param:ReLU prelu_param:PReLU"
    " sigmoid_param:Plain tanh_param:Plain softmax_param:Softmax batch_norm_param:BatchNorm scale_param:Scale"
    " bias_param:Scale power_param:Power norm_param:Normalize dropout_param:Dropout",
    "Rule": "phase:Phase level:int32 stage:string*",
    "Param": "name:string lr_mult:float decay_mult:float",
    "Filler": "type:string value:float min:float max:float mean:float std:float sparse:int32 variance_norm:Fan",
    "Input": "shape:Shape*",
    "Convolution": "num_output:uint32 bias_term:bool kernel_size:uint32* kernel_h:uint32 kernel_w:uint32 stride:uint32*"
    " stride_h:uint32 stride_w:uint32 pad:uint32* pad_h:uint32 pad_w:uint32 dilation:uint32* group:uint32"
    " weight_filler:Filler bias_filler:Filler engine:Engine",
    "Pooling": "pool:Method kernel_size:uint32* kernel_h:uint32 kernel_w:uint32 stride:uint32* stride_h:uint32"
    " stride_w:uint32 pad:uint32* pad_h:uint32 pad_w:uint32 global_pooling:bool engine:Engine",
    "InnerProduct": "num_output:uint32 bias_term:bool weight_filler:Filler bias_filler:Filler",
    "Eltwise": "operation:Operation coeff:float* stable_prod_grad:bool",
    "Concat": "axis:int32 concat_dim:uint32",
    "Slice": "axis:int32 slice_point:uint32* slice_dim:uint32",
    "Permute": "order:uint32*",
    "Reshape": "shape:Shape",
    "Flatten": "axis:int32 end_axis:int32",
    "ReLU": "negative_slope:float engine:Engine",
    "PReLU": "channel_shared:bool filler:Filler",
    "Plain": "engine:Engine",
    "Softmax": "axis:int32 engine:Engine",
    "BatchNorm": "use_global_stats:bool moving_average_fraction:float eps:float",
    "Scale": "axis:int32 num_axes:int32 bias_term:bool filler:Filler bias_filler:Filler",
    "Power": "power:float scale:float shift:float",
    "Normalize": "across_spatial:bool channel_shared:bool eps:float scale_filler:Filler",
    "Dropout": "dropout_ratio:float",
}
_ENUMS = {
    "Phase": "TRAIN TEST",
    "Fan": "FAN_IN FAN_OUT AVERAGE",
    "Engine": "DEFAULT CAFFE CUDNN",
    "Method": "MAX AVE",
    "Operation": "PROD SUM MAX",
}

# By layer type: the field that holds its parameters, and the defaults of those that matter here.
PARAMETERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Convolution": ("convolution_param", {"num_output": 0, "bias_term": True, "group": 1}),
    "Deconvolution": ("convolution_param", {"num_output": 0, "bias_term": True, "group": 1}),
    "InnerProduct": ("inner_product_param", {"num_output": 0, "bias_term": True}),
    "Pooling": ("pooling_param", {"pool": "MAX", "global_pooling": False}),
    "Eltwise": ("eltwise_param", {"operation": "SUM", "coeff": []}),
    "Concat": ("concat_param", {"axis": 1}),
    "Slice": ("slice_param", {"axis": 1, "slice_point": []}),
    "Permute": ("permute_param", {"order": []}),
    "Reshape": ("reshape_param", {}),
    "Flatten": ("flatten_param", {"axis": 1, "end_axis": -1}),
    "ReLU": ("relu_param", {"negative_slope": 0.0}),
    "Softmax": ("softmax_param", {"axis": 1}),
    "BatchNorm": ("batch_norm_param", {"eps": 1e-5}),
    "Scale": ("scale_param", {"axis": 1, "bias_term": False}),
    "Bias": ("bias_param", {"axis": 1}),
    "Power": ("power_param", {"power": 1.0, "scale": 1.0, "shift": 0.0}),
    "Normalize": ("norm_param", {"across_spatial": True, "eps": 1e-10}),
}
# The window's parameters, each with the field that gives both sides at once, and its default.
WINDOW = {"kernel": ("kernel_size", 0), "stride": ("stride", 1), "pad": ("pad", 0)}


def message(name: str) -> Any:
    """A new, empty message."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"caffe.{name}"))()


@cache
def _pool() -> Any:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
    for name, values in _ENUMS.items():  # each in a message of its own, since two of them have a MAX
        enum = file.message_type.add(name=name).enum_type.add(name="Value")
        for index, value in enumerate(values.split()):
            enum.value.add(name=value, number=index)
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for position, spec in enumerate(fields.split(), 1):
            declaration, _, number = spec.partition("=")
            field_name, kind = declaration.rstrip("*").split(":")
            field = described.field.add(name=field_name, number=int(number or position))
            field.label = Field.LABEL_REPEATED if declaration.endswith("*") else Field.LABEL_OPTIONAL
            if kind in _ENUMS:
                field.type, field.type_name = Field.TYPE_ENUM, f".caffe.{kind}.Value"
            elif kind in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".caffe.{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
                if number and declaration.endswith("*"):
                    field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
