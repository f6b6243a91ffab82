"""Lane backends for `mpc.lanes`: threads, a spill file and Dask. See docs/scaling.md."""
