"""What a run shows to the user: progress and summaries on the terminal, and the run's page in Prefect."""
