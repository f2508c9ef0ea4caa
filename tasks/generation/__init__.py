"""Generation jobs: items, batches, pipelines and outputs."""
