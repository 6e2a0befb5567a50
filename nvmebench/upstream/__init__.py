"""ds_nvme_tune: running it and reading its logs."""
