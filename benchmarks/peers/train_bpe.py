"""Trains GPT-2-style BPE on a folder of parquet with `tokenizers` or with gigatoken alone. It keeps nothing."""

import sys

import pyarrow.parquet as pq

library, folder, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
texts = pq.read_table(folder, columns=["text"])["text"].to_pylist()
if library == "gigatoken":
    import gigatoken

    gigatoken.train_bpe(b"\xff".join(map(str.encode, texts)), size, [], separator=b"\xff")
else:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    made.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet))
