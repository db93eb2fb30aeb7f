"""Operations on Arrow arrays, and on tables of any schema."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.core.arrays import Array, bounds_of

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def strings(data: bytes | memoryview, offsets: Array) -> pa.LargeStringArray:
    """View the bytes between offsets as strings, without checking their UTF-8."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def string_array(texts: Sequence[str | None]) -> pa.LargeStringArray:
    """Do what `pa.array` does, which would import pandas: 0.3 s and 50 MB."""
    encoded = [(text or "").encode() for text in texts]
    present = np.packbits(np.array([text is not None for text in texts], bool), bitorder="little")
    buffers = present, bounds_of([*map(len, encoded)]), b"".join(encoded)
    return pa.Array.from_buffers(pa.large_string(), len(texts), list(map(pa.py_buffer, buffers)))


def repeated(text: str, count: int) -> pa.StringArray:
    """Return a column that has one text in every row."""
    return pa.repeat(string_array([text]).cast(pa.string())[0], count)


def as_arrow(array: Array) -> pa.Array:
    """Wrap a flat array of numbers or bools. `pa.array` would import pandas: 0.3 s and 50 MB."""
    data = np.packbits(array, bitorder="little") if array.dtype == bool else np.ascontiguousarray(array)
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(data)])


def as_numpy(counts: pa.Array) -> Array:
    """View 64-bit counts without nulls as numpy. Arrow's `to_numpy` would import pandas, which takes 0.3 s."""
    return np.frombuffer(counts.buffers()[1] or b"", np.int64, len(counts), 8 * counts.offset)


def non_empty(trimmed: pa.LargeStringArray) -> Array:
    """Return the indices of the strings that are not empty."""
    return np.flatnonzero(as_numpy(pc.binary_length(trimmed))).astype(np.int64, copy=False)


def is_valid(column: pa.Array | pa.ChunkedArray) -> bool:
    """Tell whether all strings in a column are UTF-8."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def take_rows(table: pa.Table, indices: pa.Int64Array) -> pa.Table:
    try:
        return table.take(indices)
    except pa.ArrowNotImplementedError:  # pyarrow 26 cannot take from string_view columns
        rows = [table.slice(index, 1) for index in indices.to_pylist()]
        return pa.concat_tables([table.slice(0, 0), *rows]).combine_chunks()


def one_chunk(column: pa.ChunkedArray) -> pa.Array:
    """Join a column's chunks. `combine_chunks` would copy a single one too."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def column_at(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return a column by its dotted name. It is null where a struct above it is."""
    while name not in table.column_names:
        if not any(map(pa.types.is_struct, table.schema.types)):
            raise pa.ArrowInvalid(f"the column {name} is in the schema but not in the data")
        table = table.flatten()
    return table.column(name)


def joinable(table: pa.Table) -> pa.Table:
    """Widen the types that fail when rows are selected and joined. Parquet stores the same values for them."""
    for index, kind in enumerate(table.schema.types):
        if (wider := _joinable(kind)) != kind:
            table = table.set_column(
                index, table.field(index).with_type(wider), table.column(index).cast(wider)
            )
    return table


def _joinable(kind: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_dictionary(kind) and kind.index_type.bit_width < 32:  # pandas sizes them file by file
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if types.is_struct(kind):  # a required field is null where its struct is
        return pa.struct([each.with_type(_joinable(each.type)).with_nullable(True) for each in kind])
    if types.is_list(kind) or types.is_large_list(kind):
        item = kind.value_field.with_type(_joinable(kind.value_type))
        return pa.list_(item) if types.is_list(kind) else pa.large_list(item)
    return kind


def with_texts(table: pa.Table, name: str, texts: pa.LargeStringArray) -> pa.Table:
    """Replace the column of a dotted name by `texts`, keeping its place and type."""
    arrays = list(map(one_chunk, table.columns))
    fields, arrays = _replaced(list(table.schema), arrays, name, texts)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _replaced(
    fields: list[pa.Field], arrays: list[pa.Array], name: str, texts: pa.Array
) -> tuple[list[pa.Field], list[pa.Array]]:
    names = [field.name for field in fields]
    parents = [
        i for i, f in enumerate(fields) if pa.types.is_struct(f.type) and name.startswith(f"{f.name}.")
    ]
    if name in names:
        index = names.index(name)
        new = _cast(texts, fields[index].type)
    elif parents:
        index, parent = parents[0], arrays[parents[0]]
        children = [parent.field(number) for number in range(parent.type.num_fields)]
        inner, children = _replaced(list(parent.type), children, name[len(names[index]) + 1 :], texts)
        absent = pc.and_(parent.is_null(), texts.is_null())
        new = pa.StructArray.from_arrays(children, fields=inner, mask=absent)
    else:  # JSON rows may write the key in another case
        return [*fields, pa.field(name, pa.string())], [*arrays, texts.cast(pa.string())]
    fields[index], arrays[index] = fields[index].with_type(new.type), new
    return fields, arrays


def _cast(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(kind):
        return _cast(texts, kind.value_type).dictionary_encode().cast(kind)
    return texts.cast(pa.string() if pa.types.is_null(kind) else kind)


def row_sizes(table: pa.Table) -> Array:
    """Estimate each row's bytes from its values alone, so that the result does not depend on batching."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        sizes += np.concatenate([_value_sizes(chunk) for chunk in column.chunks])
    return sizes


def _value_sizes(array: pa.Array) -> Array:
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _value_sizes(array.storage)
    if types.is_dictionary(kind):
        return _value_sizes(array.dictionary_decode())
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return _value_sizes(array.cast(pa.large_binary()))
    if kind in _TEXT_TYPES:
        return _counts(pc.binary_length(array))
    if types.is_struct(kind):
        return np.asarray(sum(map(_value_sizes, array.flatten()), np.zeros(len(array), np.int64)))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        ends = bounds_of(_counts(pc.list_value_length(array)))
        return np.asarray(np.diff(bounds_of(_value_sizes(array.flatten()))[ends]))
    return np.full(len(array), 8, np.int64)


def _counts(lengths: pa.Array) -> Array:
    return as_numpy(pc.coalesce(lengths.cast(pa.int64()), as_arrow(np.zeros(1, np.int64))[0]))


def compacted(table: pa.Table) -> pa.Table:
    """Give each column one chunk, and a dictionary of only its own values, since parquet's bytes show both."""
    columns = []
    for column in table.columns:
        kind = column.type
        if pa.types.is_dictionary(kind) and not kind.ordered:
            column = column.cast(kind.value_type).combine_chunks().dictionary_encode().cast(kind)
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=table.schema).combine_chunks()
