"""`nvmebench run` puts this folder on the job's PYTHONPATH, so any further module in it would hide one of the job's."""
