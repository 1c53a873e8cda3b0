"""The tables of TFLite's schema, as data. The options tables are generated; this adds the structural and newer ones."""

import functools
import re
from typing import NamedTuple

from refkern.formats.tflite.generated_schema import ENUM_MEMBERS, OPTIONS_TABLES


class Field(NamedTuple):
    name: str
    type: str  # A `struct` code, "string", a table's name, or the name of a union.
    is_vector: bool = False
    default: int | float = 0


def get_enum_names(enum: str) -> dict[int, str]:
    return dict(enumerate(ENUM_MEMBERS[enum].split()))


OPERATORS = get_enum_names("BuiltinOperator") | {209: "STABLEHLO_CASE"}
# A union's member is chosen by the field before it.
UNIONS = {
    "Options": get_enum_names("BuiltinOptions"),
    "Options2": get_enum_names("BuiltinOptions2") | {23: "StablehloCaseOptions"},
    "Details": {1: "CustomQuantization", 2: "BlockwiseQuantization", 3: "MultiAxisQuantization"},
    "Indices": {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"},
}
# Fields in slot order. A dash is a field that does not affect results.
_TABLES = {
    "Model": "version:I operator_codes:[OperatorCode] subgraphs:[SubGraph] - buffers:[Buffer] - metadata:[Metadata] "
    "signature_defs:[SignatureDef] external_buffer_groups:[ExternalBufferGroup] external_buffers:[ExternalBuffer]",
    "OperatorCode": "deprecated_builtin_code:b custom_code:string version:i=1 builtin_code:i",
    "SubGraph": "tensors:[Tensor] inputs:[i] outputs:[i] operators:[Operator] name:string",
    "Operator": "opcode_index:I inputs:[i] outputs:[i] options_type:B options:Options custom_options:[B] - - "
    "intermediates:[i] large_custom_options_offset:Q large_custom_options_size:Q options2_type:B options2:Options2",
    "Tensor": "shape:[i] type:b buffer:I name:string quantization:QuantizationParameters is_variable:? "
    "sparsity:SparsityParameters shape_signature:[i] has_rank:? variant_tensors:[VariantSubType] external_buffer:I",
    "VariantSubType": "shape:[i] type:b has_rank:?",
    "QuantizationParameters": "- - scale:[f] zero_point:[q] details_type:B details:Details quantized_dimension:i",
    "CustomQuantization": "custom:[B]",
    "BlockwiseQuantization": "scales:i zero_points:i block_size:i block_shape:[i]",
    "MultiAxisQuantization": "scales:i zero_points:i block_size:i quantized_dimensions:[i]",
    "SparsityParameters": "traversal_order:[i] block_map:[i] dim_metadata:[DimensionMetadata]",
    "DimensionMetadata": "format:b dense_size:i segments_type:B segments:Indices indices_type:B indices:Indices",
    "Int32Vector": "values:[i]",
    "Uint16Vector": "values:[H]",
    "Uint8Vector": "values:[B]",
    "Buffer": "data:[B] offset:Q size:Q",
    "ExternalBufferGroup": "name:string",
    "ExternalBuffer": "id:I group:I offset:Q length:Q packing:string",
    "Metadata": "name:string buffer:I",
    "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:string - subgraph_index:I",
    "TensorMap": "name:string tensor_index:I",
    "StablehloCaseOptions": "branch_subgraph_indices:[i]",
}
_NEWER_FIELDS = {"FullyConnectedOptions": {5: Field("quant_spec", "B", is_vector=True)}}
_IRREGULAR_TABLE_NAMES = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"], "Pool2DOptions"),
    **dict.fromkeys(["MEAN", "SUM", *(f"REDUCE_{x}" for x in ("ALL", "ANY", "MAX", "MIN", "PROD"))], "ReducerOptions"),
    "CONV_3D_TRANSPOSE": "Conv3DOptions",
    "L2_NORMALIZATION": "L2NormOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
    **dict.fromkeys(["MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"], "RandomOptions"),
}
_OPTIONS_BY_LOWERCASE_NAME = {
    table.lower(): (union.lower(), code, table)
    for union in ("Options", "Options2")
    for code, table in UNIONS[union].items()
}


@functools.cache
def get_fields(table: str) -> dict[int, Field]:
    """A table's fields by slot."""
    fields = {}
    for slot, declaration in enumerate((_TABLES[table] if table in _TABLES else OPTIONS_TABLES[table]).split()):
        if declaration != "-":
            name, type_name, default = re.split("[:=]", f"{declaration}=0")[:3]
            value = float(default) if type_name == "f" else int(default)
            fields[slot] = Field(name, type_name.strip("[]"), type_name.startswith("["), value)
    return fields | _NEWER_FIELDS.get(table, {})


def find_options_table(op: str) -> tuple[str, int, str] | None:
    """Where a builtin op stores its options: the operator's field, the union's type code and the table's name."""
    table = _IRREGULAR_TABLE_NAMES.get(op, op.replace("_", "") + "options")
    return _OPTIONS_BY_LOWERCASE_NAME.get(table.lower())
