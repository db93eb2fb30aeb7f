"""Times prep and the fasttext library on each model, and prep and datatrove on redaction, in CPU seconds."""

import json
import sys
import time
from pathlib import Path

import fasttext
import pyarrow as pa
import pyarrow.parquet as pq
from datatrove.pipeline.formatters import PIIFormatter

from prep.cleaning.annotation.fasttext import FastText
from prep.cleaning.annotation.fasttext_file import read_fasttext
from prep.cleaning.redaction import redacted
from prep.core.arrays import text_bytes

source, out, *models = sys.argv[1:]
texts = pq.read_table(source, columns=["text"])["text"].cast(pa.large_string()).combine_chunks()
lines = [text.replace("\n", " ") for text in texts.to_pylist()]
sample = lines[::5]  # the peers have no cache, so their rate does not depend on the amount
megabytes = [sum(len(line.encode()) for line in each) / 1e6 for each in (lines, sample)]


def rates(ours, theirs):
    ours(texts[:1])  # loads the kernels
    times = [time.process_time()]
    ours(texts)
    times.append(time.process_time())
    for line in sample:
        theirs(line)
    return megabytes[0] / (times[1] - times[0]), megabytes[1] / (time.process_time() - times[1])


found = {"redact": rates(lambda part: redacted(text_bytes(part), ("email", "ip")), PIIFormatter().format)}
for path in map(Path, models):
    model = FastText(read_fasttext(path, path.name))
    found[path.name] = rates(
        lambda part, own=model: own.predict(part, None), fasttext.load_model(str(path)).predict
    )
Path(out, "rates").write_text(json.dumps(found))
