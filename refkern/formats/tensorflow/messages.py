"""The parts of TensorFlow's protobuf schema that refkern reads, so that parsing needs no TensorFlow.

A field is "number name type": `*` makes it repeated, `?` a member of a oneof, and `{}` a map from strings.
Fields that are not listed are preserved in a round trip.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any

_SCHEMA = {
    "Dim": "1 size int64",
    "Shape": "2 dim *Dim, 3 unknown_rank bool",
    "Tensor": "1 dtype int32, 2 tensor_shape Shape, 4 tensor_content bytes, 5 float_val *float, 6 double_val *double,"
    "7 int_val *int32, 8 string_val *bytes, 9 scomplex_val *float, 10 int64_val *int64, 11 bool_val *bool,"
    "12 dcomplex_val *double, 13 half_val *int32, 16 uint32_val *uint32, 17 uint64_val *uint64",
    "List": "2 s *bytes, 3 i *int64, 4 f *float, 5 b *bool, 6 type *int32, 7 shape *Shape, 8 tensor *Tensor,"
    "9 func *FunctionName",
    "Attribute": "1 list ?List, 2 s ?bytes, 3 i ?int64, 4 f ?float, 5 b ?bool, 6 type ?int32, 7 shape ?Shape,"
    "8 tensor ?Tensor, 9 placeholder ?string, 10 func ?FunctionName",
    "FunctionName": "1 name string, 2 attr {}Attribute",
    "Node": "1 name string, 2 op string, 3 input *string, 4 device string, 5 attr {}Attribute, 7 full_type bytes",
    "Argument": "1 name string, 3 type int32, 7 handle_data *bytes",
    "Signature": "1 name string, 2 input_arg *Argument, 3 output_arg *Argument, 20 control_output *string",
    "Function": "1 signature Signature, 3 node_def *Node, 4 ret {}string, 5 attr {}Attribute, 6 control_ret {}string,"
    "7 arg_attr *bytes, 8 resource_arg_unique_id *bytes",
    "Library": "1 function *Function",
    "Versions": "1 producer int32",
    "Graph": "1 node *Node, 2 library Library, 4 versions Versions",
    "TensorInfo": "1 name string, 2 dtype int32, 3 tensor_shape Shape",
    "Entry": "1 inputs {}TensorInfo, 2 outputs {}TensorInfo",
    "MetaInfo": "4 tags *string",
    "Saver": "1 filename_tensor_name string, 3 restore_op_name string",
    "NodeList": "1 value *string",
    "Collection": "1 node_list NodeList",
    "MetaGraph": "1 meta_info_def MetaInfo, 2 graph_def Graph, 3 saver_def Saver, 4 collection_def {}Collection,"
    "5 signature_def {}Entry",
    "SavedModel": "1 schema_version int64, 2 meta_graphs *MetaGraph",
    "BundleHeader": "1 num_shards int32, 2 endianness int32",
    "BundleEntry": "1 dtype int32, 2 shape Shape, 3 shard_id int32, 4 offset int64, 5 size int64, 7 slices *bytes",
}


def _add_field(message: Message, number: int, name: str, field_type: str) -> None:
    field = message.field.add(name=name, number=number)
    field.label = field.LABEL_REPEATED if field_type[0] in "*{" else field.LABEL_OPTIONAL
    if field_type[0] == "?":
        field.oneof_index = 0
    type_name = field_type.lstrip("*?{}")
    if field_type[0] == "{":
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry", options={"map_entry": True})
        _add_field(entry, 1, "key", "string")
        _add_field(entry, 2, "value", type_name)
        field.type, field.type_name = field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
    elif type_name in _SCHEMA:
        field.type, field.type_name = field.TYPE_MESSAGE, f".{type_name}"
    else:
        field.type = getattr(field, f"TYPE_{type_name.upper()}")


def _build_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="tensorflow.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name, oneof_decl=[{"name": "value"}] if "?" in fields else [])
        for number, name, field_type in map(str.split, fields.split(",")):
            _add_field(message, int(number), name, field_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


GraphDef, NodeDef, SavedModel, BundleHeader, BundleEntry = _build_classes(
    "Graph", "Node", "SavedModel", "BundleHeader", "BundleEntry"
)
