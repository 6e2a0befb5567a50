"""`optimize`: the whole offload config, tuned on a job's real steps."""
