#!/bin/bash
# Keeps a job off a node that fails `clusterctl health --local`, and drains the node with the reason.
# Put it beside slurm-health.sh. In slurm.conf:
#   Prolog=/etc/slurm/slurm-prolog.sh
#   SchedulerParameters=nohold_on_prolog_fail    # the job goes back to the queue, and is not held
exec /bin/bash "${0%/*}/slurm-health.sh"
