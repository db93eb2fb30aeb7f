"""datatrove's tokenizer without its shuffle, or its four MinHash stages, on a Ray cluster of two cores."""

import sys

import ray
from datatrove.executor import RayPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import ParquetWriter

job, source, out, tokenizer = sys.argv[1:]
if job == "tokenize":
    write = DocumentTokenizer(f"{out}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    stages = [([ParquetReader(source), write], 2)]
else:
    buckets = minhash.MinhashConfig().num_buckets
    stages = [
        ([ParquetReader(source), minhash.MinhashDedupSignature(f"{out}/signatures")], 2),
        ([minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], buckets),
        ([minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
        (
            [
                ParquetReader(source),
                minhash.MinhashDedupFilter(f"{out}/remove"),
                ParquetWriter(f"{out}/kept"),
            ],
            2,
        ),
    ]
ray.init("auto")
for number, (pipeline, tasks) in enumerate(stages):
    executor = RayPipelineExecutor(
        pipeline, tasks, workers=2, logging_dir=f"{out}/logs/{number}", mem_per_cpu_gb=1
    )
    executor.run()
    assert not executor.get_incomplete_ranks(), "a rank failed"
