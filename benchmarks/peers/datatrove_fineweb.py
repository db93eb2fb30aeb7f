"""FineWeb's recipe in datatrove, from WARC files to token shards, in one process at a time.

Saves each page's extracted and final text, and the URLs that each step passed on. Nothing is downloaded.
"""

import json
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter
from fasttext import load_model
from tldextract import TLDExtract

folder, language_model, domains, tokenizer, out = sys.argv[1:]


def recorded(name, with_text=False):
    def record(documents, rank, world_size):
        with open(f"{out}/{name}.jsonl", "w") as file:
            for each in documents:
                row = {"url": each.metadata["url"], "text": each.text if with_text else None}
                print(json.dumps(row), file=file)
                yield each

    return record


def blocked(documents, rank, world_size):
    with open(domains) as lines:
        step = filters.URLFilter(extra_domains=lines, use_integrated_lists=False)
    step.tldextractor = TLDExtract(suffix_list_urls=(), cache_dir=None)
    return step.run(documents)


def english(documents, rank, world_size):
    filters.LanguageFilter._requires_dependencies = []  # it asks for another build of the same library by name
    step = filters.LanguageFilter("en")
    step.model._model = load_model(language_model)
    return step.run(documents)


judges = {
    "language": english,
    "gopher_repetition": filters.GopherRepetitionFilter(),
    "gopher_quality": filters.GopherQualityFilter(),
    "c4": filters.C4QualityFilter(filter_no_terminal_punct=False),
    "fineweb": filters.FineWebQualityFilter(),
}
first = [WarcReader(folder), blocked, Trafilatura(timeout=60), recorded("extracted", True)]
first += [each for name, step in judges.items() for each in (step, recorded(name))]
last = [minhash.MinhashDedupFilter(f"{out}/remove"), recorded("near_duplicate", True), PIIFormatter()]
last += [recorded("redact", True), JsonlWriter(f"{out}/kept")]
last += [DocumentTokenizer(f"{out}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)]
stages = [
    ([*first, JsonlWriter(f"{out}/filtered")], 1),
    ([JsonlReader(f"{out}/filtered"), minhash.MinhashDedupSignature(f"{out}/signatures")], 1),
    (
        [minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")],
        minhash.MinhashConfig().num_buckets,
    ),
    ([minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
    ([JsonlReader(f"{out}/filtered"), *last], 1),
]
for number, (pipeline, tasks) in enumerate(stages):
    LocalPipelineExecutor(pipeline, tasks, workers=1, logging_dir=f"{out}/logs/{number}").run()
