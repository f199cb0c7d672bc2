"""GGUF files as the gguf package reads them, and changed copies of them."""

import gguf


def metadata_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def rewritten(path, out, metadata=None, tensors=lambda found: found, architecture=None):
    """A copy of a file in F32. A value of None removes its key.

    `tensors` changes a dict of arrays. In its result, a pair is an array and the type to round it to.
    """
    reader = gguf.GGUFReader(path)
    old = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(out, architecture or old)
    values = {key: (field.contents(), field.types) for key, field in reader.fields.items()}
    for key, value in (metadata or {}).items():
        if value is None:
            del values[key]
        else:
            values[key] = (
                value,
                [gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)],
            )
    for key, (value, types) in values.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(writer.arch + key.removeprefix(old) if key.startswith(old) else key, value, *types)
    for name, data in tensors({tensor.name: tensor.data for tensor in reader.tensors}).items():
        array, kind = data if isinstance(data, tuple) else (data, None)
        writer.add_tensor(name, array if kind is None else gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
