"""Plan a set, make one shard, and run the plan on a pool or on Dask."""
