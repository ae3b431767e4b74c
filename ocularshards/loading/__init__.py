"""From a set to batches: the order, the augmentation and the DALI pipeline."""
