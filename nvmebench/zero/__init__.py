"""What DeepSpeed does with a job, worked out from its source and without running it.

Commands need these few names:

    job.Job                  what the user runs. `reading` makes one, and `keys` names its config's keys
    estimate.Machine         where it runs: this machine, or one that flags describe
    estimate.Estimate        the RAM, GPU memory, disk, traffic and checkpoint risks of a job on a machine
    fitting.place            where the parts of a job go on a machine
    remedies.fit             the least changes with which a user's config fits it
    checks.job_findings      what is wrong with a job. `checks.repair` mends it
    gate.Gate                whether a change puts an existing checkpoint at risk

`layout`, `allocations`, `memory`, `traffic`, `fetching`, `coordinator` and `shortening` do the working-out behind an
estimate.
"""
