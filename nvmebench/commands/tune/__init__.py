"""`tune` runs ds_nvme_tune, and `import` reads the logs that it has left."""
