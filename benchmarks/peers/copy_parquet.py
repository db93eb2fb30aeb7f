"""Reads every row of a folder of parquet and writes it with prep's compression: no checks, hash or sync."""

import sys
from pathlib import Path

import pyarrow.parquet as pq

folder, out = map(Path, sys.argv[1:])
for path in sorted(folder.glob("*.parquet")):
    file = pq.ParquetFile(path)
    with pq.ParquetWriter(
        out / path.name, file.schema_arrow, compression="zstd", compression_level=1
    ) as writer:
        for batch in file.iter_batches(1000, use_threads=False):
            writer.write_batch(batch)
