import gzip
import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lib.train.data import get_batch, open_tokens


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def written_by(save, tokens):
    save(tokens, buffer := io.BytesIO())
    return buffer.getvalue()


def llmc(magic, version, count, body=b""):
    return np.array([magic, version, count] + [0] * 253, "<i4").tobytes() + body


TOKENS = [1, 0, 127, 5]
RAW16, RAW32 = (np.array(TOKENS, dtype).tobytes() for dtype in ("<u2", "<u4"))
TEXT = "\ufeffcafé\r\n".encode()
MANY = np.random.default_rng(0).integers(0, 50_257, 500)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("name", "content", "dtype", "expected"),
    [
        ("my text.txt", TEXT, None, list(TEXT)),
        ("cut.txt", ("é" + "語" * 6000).encode(), None, list(("é" + "語" * 6000).encode())),
        ("dna.bin", bytes(range(4)) * 50, "uint8", [0, 1, 2, 3] * 50),
        ("gpt2.bin", MANY.astype("<u2").tobytes(), "uint16", MANY.tolist()),
        ("notes.md", TEXT * 20 + b"\0", None, [*TEXT * 20, 0]),
        ("sums.txt", b"1+2=3\n" * 9, None, list(b"1+2=3\n" * 9)),
        ("ids.txt", b"12 " * 9, "uint8", list(b"12 " * 9)),
        ("raw.bin", RAW16, "uint16", TOKENS),
        ("raw.npy", RAW32, np.uint32, TOKENS),
        ("llmc.bin", llmc(20240520, 1, 4, RAW16), None, TOKENS),
        ("llmc.bin", llmc(20240801, 7, 4, RAW32), "uint32", TOKENS),
        *[("a.npy", npy(np.array(TOKENS, t)), None, TOKENS) for t in ("i1", "u2", ">i4", "u8")],
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_files_are_mapped_read_only(tmp_path, name, content, dtype, expected):
    (tmp_path / name).write_bytes(content)
    tokens = open_tokens(tmp_path / name, dtype)
    assert isinstance(tokens, np.memmap) and not tokens.flags.writeable
    assert tokens.tolist() == expected
    inputs, targets = get_batch(tokens, 1, len(tokens) - 1, torch.Generator())
    assert (inputs.tolist(), targets.tolist()) == ([expected[:-1]], [expected[1:]])


@pytest.mark.parametrize(
    ("name", "content", "dtype", "message"),
    [
        ("a.txt", b"", None, "empty"),
        ("a.tokens", RAW16, None, "not UTF-8 text. .* give the dtype"),
        ("a.dat", (MANY | 0x101).astype("<u2").tobytes(), None, "is not UTF-8"),
        ("a.txt", gzip.compress(TEXT, mtime=0), None, "compressed"),
        ("a.bin", MANY.astype("<u4").tobytes(), "uint16", "wider dtype than uint16"),
        ("a.bin", (5 * MANY).astype("<u4").tobytes(), "int16", "wider dtype"),
        ("a.bin", MANY.astype("<i8").tobytes(), "uint32", "wider dtype"),
        ("a.bin", MANY.astype("<u4").tobytes(), "uint8", "wider dtype"),
        ("a.txt", written_by(lambda ids, file: np.savetxt(file, ids, "%d"), MANY), None, "digits"),
        ("a.txt", written_by(lambda ids, file: np.savetxt(file, ids), MANY), None, "digits"),
        ("a.json", json.dumps({"input_ids": MANY.tolist() * 9}).encode(), "uint16", "digits"),
        ("a.csv", ("\ufeffid\r\n" + "\r\n".join(map(str, MANY))).encode(), None, "digits"),
        ("a.txt.gz", TEXT, None, "compressed"),
        ("a.bin", gzip.compress(RAW16, mtime=0), "uint8", "compressed"),
        ("a.bin.gz", RAW16, "uint16", "compressed"),
        ("a.pt", written_by(torch.save, torch.arange(9)), "uint16", "packed"),
        ("a.bin", written_by(lambda tokens, file: np.savez(file, tokens), MANY), "uint8", "packed"),
        ("a.bin", RAW16, "uint16,,", ""),
        ("a.bin", RAW16, None, "give their dtype"),
        ("a.npy", RAW16, None, "give their dtype"),
        ("a.bin", RAW16[:-1], "uint16", "7 bytes are not a whole number"),
        ("a.bin", RAW32, "float32", "must be integers"),
        ("a.npy", npy(np.ones(4)), None, "must be integers, not float64"),
        ("a.npy", npy(np.ones((2, 2), int)), None, r"shape \(2, 2\)"),
        ("a.npy", npy(np.ones(0, int)), None, "non-empty"),
        ("a.npy", npy(np.ones(4, "i4"))[:-1], None, "do not fit the .npy header"),
        ("a.npy", npy(np.ones(4, "i4")) + b"more", None, "4 bytes at the end"),
        ("a.npy", npy(np.ones(4, "i4"))[:20], None, "do not fit the .npy header"),
        ("a.npy", npy(np.ones(4, "i4")), "uint16", "header says int32, not uint16"),
        ("a.bin", llmc(20240520, 1, 5, RAW16), None, "do not fit the header's 5"),
        ("a.bin", llmc(20240520, 2, 4, RAW16), None, "unknown version"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, dtype, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        open_tokens(tmp_path / name, dtype)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_text_in_another_encoding_is_read_as_it_was_saved_with_a_warning(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(content := "Call me Ishmaël".encode(encoding))
    with pytest.warns(UserWarning, match="a.txt is not UTF-8") as caught:
        assert bytes(open_tokens(tmp_path / "a.txt")) == content
    assert [each.filename for each in caught] == [__file__]


@given(st.integers(1, 8), st.integers(1, 4))
def test_every_window_can_be_drawn_and_targets_are_one_later(context, spare):
    tokens = np.arange(context + spare, dtype=np.uint16)
    inputs, targets = get_batch(tokens, 200, context, torch.Generator().manual_seed(0))
    assert inputs.dtype == torch.int64 and inputs.shape == (200, context)
    assert torch.equal(targets, inputs + 1)
    assert set(inputs[:, 0].tolist()) == set(range(spare))


def test_too_few_tokens():
    with pytest.raises(ValueError, match="too few"):
        get_batch(np.arange(8), 1, 8, torch.Generator())
