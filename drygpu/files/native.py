"""Stand-ins for libraries that open their files in native code, where Python's do not see them.

Each gives the library the path of the run's own copy. None of the libraries is imported here.
"""

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from drygpu.files import diversion
from drygpu.files.diversion import is_a_path, to_read, to_write
from drygpu.patches import GUARDS

_replaces = partial(GUARDS.replaces, when=diversion.of_files)


def _translates(
    translate: Callable[[Any], Any], owner: str, names: str, position: int, keyword: str
) -> None:
    """Translate the path that these functions take at `position`, or else as `keyword`."""

    @_replaces(owner, names)
    def stand_in(_: object, original: Any, *args: Any, **kwargs: Any) -> Any:
        _require_local(kwargs.get("filesystem"), translate)
        if len(args) > position:
            args = (*args[:position], translate(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = translate(kwargs[keyword])
        return original(*args, **kwargs)


def _require_local(filesystem: object, translate: object) -> None:
    """Refuse a write through one of pyarrow's other file systems, whose paths are not ours."""
    kind = type(filesystem).__name__
    if filesystem is not None and kind != "LocalFileSystem" and translate is not to_read:
        raise PermissionError(errno.EPERM, f"A simulated run cannot divert a write to a {kind}")


def _folder_to_write(path: Any) -> Any:
    """The copy of a folder that the library would make, if it is missing, and then fill."""
    os.makedirs(path, exist_ok=True)
    return to_write(path)


_reads = partial(_translates, to_read)
_writes = partial(_translates, to_write)

# torch.save and torch.package share this writer.
_writes("torch._C:PyTorchFileWriter", "__init__", 1, "file_name")
_reads("torch._C:PyTorchFileReader", "__init__", 1, "file_name")
_writes("torch._C:ScriptModule", "save _save_for_mobile", 1, "filename")
_reads("torch._C", "import_ir_module", 1, "filename")

_writes("safetensors", "serialize_file", 1, "filename")
_reads("safetensors", "safe_open", 0, "filename")

_writes("tokenizers:Tokenizer", "save", 1, "path")
_reads("tokenizers:Tokenizer", "from_file", 0, "path")
_writes("tokenizers.models:Model", "save", 1, "folder")

_writes("cv2", "imwrite imwritemulti VideoWriter", 0, "filename")
_reads("cv2", "imread VideoCapture", 0, "filename")

# pandas and datasets write their Parquet files through these.
_writes("pyarrow.parquet.core:ParquetWriter", "__init__", 1, "where")
_reads("pyarrow.parquet.core:ParquetFile", "__init__", 1, "source")
_reads("pyarrow.parquet.core", "read_table", 0, "source")
_translates(_folder_to_write, "pyarrow.dataset", "write_dataset", 1, "base_dir")
_writes("pyarrow.feather", "write_feather", 1, "dest")
_reads("pyarrow.feather", "read_table", 0, "source")
_writes("pyarrow.csv", "write_csv", 1, "output_file")
_writes("pyarrow.ipc:RecordBatchFileWriter", "__init__", 1, "sink")
_writes("pyarrow.ipc:RecordBatchStreamWriter", "__init__", 1, "sink")
_writes("pyarrow", "output_stream create_memory_map", 0, "source")
_reads("pyarrow", "input_stream", 0, "source")
_writes("polars:DataFrame", "write_parquet write_csv write_ipc", 1, "file")
_writes("polars:LazyFrame", "sink_parquet sink_csv sink_ipc", 1, "path")
_reads("polars", "read_parquet scan_parquet", 0, "source")


def _for_mode(path: Any, mode: str) -> Any:
    """The path to give to native code that opens it in `mode`, which is like Python's."""
    if mode in ("r", "rb"):
        return to_read(path)
    if mode in ("x", "w-") and is_a_path(path) and os.path.exists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    return to_write(path, keep_contents=not mode.startswith("w"))


@_replaces("pyarrow", "memory_map OSFile")
def _open_for_arrow(_: object, original: Any, path: Any, mode: str = "r", **kwargs: Any) -> Any:
    return original(_for_mode(path, mode), mode, **kwargs)


@_replaces("h5py:File", "__init__")
def _open_hdf5(
    _: object, original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> None:
    original(file, _for_mode(name, mode), mode, *args, **kwargs)


@_replaces("lmdb", "open")
@_replaces("lmdb", "Environment")
def _open_lmdb(_: object, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Open a copy of the database, or else the real one with no lock, since that is a write."""
    options = dict(zip(["map_size", "subdir", "readonly"], args, strict=False)) | kwargs
    is_a_folder = options.get("subdir", True)
    data = os.path.join(path, "data.mdb") if is_a_folder else path
    if options.get("readonly"):
        place = to_read(data)
        kwargs["lock"] = False
    else:
        if is_a_folder and options.get("create", True) and not os.path.isdir(path):
            os.mkdir(path)
        place = to_write(data, keep_contents=True)
    return original(os.path.dirname(place) if is_a_folder else os.fspath(place), *args, **kwargs)
