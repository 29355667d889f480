"""Write with each library that opens its files in native code, and read the result back.

test_native.py runs this in a folder where each of these files holds real work.
"""

import cv2
import h5py
import lmdb
import numpy as np
import pandas
import polars
import pyarrow
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import tokenizers
import torch
import torch.package

with h5py.File("data.h5", "w") as file:
    file["loss"] = [1.0]
with h5py.File("data.h5", "a") as file:
    file["loss"][0] = 2
    file.attrs["step"] = 3
with h5py.File("data.h5") as file:
    assert file["loss"][0] == 2

with lmdb.open("features") as database, database.begin(write=True) as transaction:
    assert transaction.get(b"real") == b"work"
    transaction.put(b"real", b"made-up")
with lmdb.open("features", readonly=True) as database, database.begin() as transaction:
    assert transaction.get(b"real") == b"made-up"
lmdb.Environment("new features").close()

assert cv2.imwrite("image.png", np.zeros((4, 4), np.uint8))
assert cv2.imread("image.png").shape == (4, 4, 3)
video = cv2.VideoWriter("video.avi", cv2.VideoWriter_fourcc(*"MJPG"), 1, (16, 16))
video.write(np.zeros((16, 16, 3), np.uint8))
video.release()

table = pyarrow.table({"loss": [1.0], "part": ["a"]})
pyarrow.parquet.write_table(table, "table.parquet")
assert pyarrow.parquet.read_table("table.parquet") == table
pyarrow.parquet.write_to_dataset(table, "parts", partition_cols=["part"])
assert len(pyarrow.parquet.read_table("parts")) == 1
pandas.DataFrame({"loss": [2.0]}).to_parquet("table.parquet")
assert pandas.read_parquet("table.parquet")["loss"][0] == 2
polars.DataFrame({"loss": [3.0]}).write_parquet("table.parquet")
assert polars.read_parquet("table.parquet")["loss"][0] == 3
polars.DataFrame({"loss": [3.0]}).write_csv("table.csv")
pyarrow.csv.write_csv(table, "table.csv")
pyarrow.feather.write_feather(table, "table.arrow")
with pyarrow.OSFile("table.arrow", "wb") as sink:
    sink.write(b"made-up")
pyarrow.ipc.new_file("table.arrow", table.schema).close()

tokenizers.models.BPE().save(".")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
assert tokenizers.Tokenizer.from_file("tokenizer.json").get_vocab_size() == 0

with torch.package.PackageExporter("package.pt") as package:
    package.save_text("notes", "loss", "made-up")
assert torch.package.PackageImporter("package.pt").load_text("notes", "loss") == "made-up"

torch.ones(1, device="cuda")
print("all were written")
