"""datatrove's own pipeline, without its shuffle. Its tokenizer uses every core."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer

folder, tokenizer, out = sys.argv[1:]
write = DocumentTokenizer(f"{out}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
LocalPipelineExecutor([ParquetReader(folder), write], tasks=1, logging_dir=f"{out}/logs").run()
