"""The Prefect flows, one module for each deployment, with their settings and the `fvflow` command line."""
