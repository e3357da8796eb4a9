"""How flows get their work done: Prefect tasks, Ray actors and torchrun, and what a run shows while it goes on."""
