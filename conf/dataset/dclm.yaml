# DCLM-baseline, 4T tokens, in its parquet copy.
path: mlfoundations/dclm-baseline-1.0-parquet
