"""The run folder: plan, machine, journal and best.json."""
