#!/bin/bash
# Drains this node when `clusterctl health --local` fails, and resumes it when that passes again.
# A node that a person drained is left alone, with its reason. In slurm.conf:
#   HealthCheckProgram=/etc/slurm/slurm-health.sh
#   HealthCheckInterval=300
# Exits with 1 if the node is unhealthy. Change the settings below in slurm-health.conf, beside this file.

# Slurm gives this script neither PATH nor HOME.
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=${HOME:-/root}
CLUSTERCTL=clusterctl
HEALTH_FLAGS=()       # such as (--mute pcie)
MOST_DRAINED=25       # percent of all nodes that this script may have drained; always at least one
RESUME=yes
conf=$(dirname "$0")/slurm-health.conf
[ ! -e "$conf" ] || . "$conf"

node=${SLURMD_NODENAME:?Slurm sets it; to try this by hand, set it to the name of this node}
mark='clusterctl: '

say() { echo "$*" >&2; logger -t clusterctl-health -- "$*" 2>/dev/null; }

# Slurm kills a health check after 60 s.
report=$(timeout 50 "$CLUSTERCTL" health --local "${HEALTH_FLAGS[@]}")
status=$?
# A broken installation would fail on every node, and says nothing about the hardware.
if [ "$status" -gt 1 ] || [ -z "$report" ]; then
    say "$node was not checked: $CLUSTERCTL ended with status $status"
    exit 0
fi

# Read after the check, which takes a while, so that a drain made meanwhile is seen.
line=$(sinfo --all --noheader --Node --nodes="$node" --format='%T|%E' | head -n 1)
state=${line%%|*} reason=${line#*|}
if [ -z "$line" ]; then
    say "sinfo does not show $node"
elif [[ $reason == "$mark"* ]]; then
    if [ "$status" = 0 ] && [ "$RESUME" = yes ] && [[ $state == drain* ]]; then
        scontrol update NodeName="$node" State=UNDRAIN && say "resumed $node"
    fi
elif [ "$status" = 1 ] && [[ $state != drain* && $state != down* && $state != fail* ]]; then
    nodes=$(sinfo --all --noheader --Node --format='%N|%E' | sort -u)
    total=$(wc -l <<<"$nodes") drained=$(grep -c "^[^|]*|$mark" <<<"$nodes")
    why=$(tail -n 1 <<<"$report" | tr '"' "'" | cut -c 1-200)
    if [ "$drained" -gt 0 ] && [ $((100 * (drained + 1))) -gt $((MOST_DRAINED * total)) ]; then
        say "$node is not drained, since $drained of $total nodes are already: $why"
        exit 0
    fi
    scontrol update NodeName="$node" State=DRAIN Reason="$mark$why" && say "drained $node: $why"
fi
exit "$status"
