"""The order, the augmentation and the DALI pipeline, which turn a set into batches."""
