"""From samples to a published dataset: the plan, its shards and the commit."""
