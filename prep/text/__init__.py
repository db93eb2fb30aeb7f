"""Documents from files, as Arrow batches."""
