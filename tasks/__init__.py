"""One thin Prefect task for each step of the DAG."""
