"""One thin Prefect task for each node, and the processes that they run on."""
