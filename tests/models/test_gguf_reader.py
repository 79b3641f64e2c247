"""The GGUF reader, against the gguf package, and on damaged files."""

import random
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from tecore.models.checkpoints.gguf_reader import TENSOR_TYPES, read_gguf

DATA = Path(__file__).parent / "data"
TOKENS = ["<s>", "", "é", "a" * 300, "\0"]


def write(path, alignment=None):
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind in "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float32 float64".split():
        getattr(writer, f"add_{kind}")(kind, 7 if kind.startswith("u") else -7)
    writer.add_bool("flag", True)
    writer.add_array("tokens", TOKENS)
    writer.add_array("scores", [0.5, -2.0])
    writer.add_array("flags", [True, False])
    writer.add_tensor("norm", np.arange(5, dtype=np.float32))
    blocks = np.arange(2 * 3 * 34, dtype=np.uint8).reshape(2, 3, 34)
    writer.add_tensor("stack", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("source", [None, 256, "gpt-oss.gguf", "qwen3.gguf"])
def test_it_reads_what_the_gguf_package_reads(source, tmp_path):
    path = DATA / source if isinstance(source, str) else write(tmp_path / "a", source)
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    fields = {key: each.contents() for key, each in theirs.fields.items() if key[:5] != "GGUF."}
    assert dict(ours.metadata) == fields
    assert list(ours.tensors) == [each.name for each in theirs.tensors]
    for each in theirs.tensors:
        tensor = ours.tensors[each.name]
        assert (tensor.kind, tensor.shape) == (each.tensor_type.name, tuple(each.shape[::-1]))
        np.testing.assert_array_equal(tensor.data, each.data.view(np.uint8))


def test_block_sizes_are_the_gguf_packages():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # older releases keep a size that ggml has left; no file holds it
            assert TENSOR_TYPES[kind.value] == (kind.name, *sizes)


def test_an_arrays_length_needs_no_decoding(tmp_path):
    metadata = read_gguf(write(tmp_path / "a")).metadata
    assert [metadata.length(key) for key in ("tokens", "flag", "absent")] == [5, None, None]


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 4), "version 4"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 40), "claims 1,099,511,627,776 tensors"),
        (b"tokens", 8, struct.pack("<Q", 1 << 32), "'tokens' claims 4,294,967,296 items"),
        (b"tokens", 8, struct.pack("<Q", 1 << 20), "'tokens' runs past the end"),
        (b"scores", 8, struct.pack("<Q", 1 << 20), "'scores' runs past the end"),
        (b"stack", 4, struct.pack("<Q", 31), "rows of 31, but Q8_0's blocks hold 32"),
        (b"stack", 28, struct.pack("<I", 99), "'stack' has the unknown type 99"),
        (b"norm", 4, struct.pack("<Q", 9), "'stack' does not start where"),
    ],
)
def test_damage_is_named(after, skip, patch, message, tmp_path):
    data = bytearray(write(tmp_path / "a").read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(patch)] = patch
    (tmp_path / "b").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_gguf(tmp_path / "b")


def test_every_cut_is_refused(tmp_path):
    data = write(tmp_path / "a").read_bytes().rstrip(b"\0")
    for size in range(len(data)):
        (tmp_path / "b").write_bytes(data[:size])
        with pytest.raises(ValueError, match="b is cut off"):
            read_gguf(tmp_path / "b")


def test_random_damage_is_refused_or_read_whole(tmp_path):
    data, rng, refused = write(tmp_path / "a").read_bytes(), random.Random(0), 0
    for _ in range(3000):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(data))] = rng.choice([0, 1, 8, 9, 255, rng.randrange(256)])
        (tmp_path / "b").write_bytes(damaged)
        try:
            metadata = read_gguf(tmp_path / "b").metadata
        except ValueError as error:
            assert str(error).startswith(("b is ", "b: ")), error
            refused += 1
            continue
        for key, value in metadata.items():
            assert metadata.length(key) == (len(value) if isinstance(value, list) else None)
    assert 500 < refused < 3000
