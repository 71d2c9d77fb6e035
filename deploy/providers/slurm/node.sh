# shellcheck shell=bash disable=SC2154
# The batch script, after the lines that `create` puts before it.
set -u
TMPDIR=$(mktemp -d "${scratch:-${TMPDIR:-/tmp}}/runyard.XXXXXX") || exit
export TMPDIR
trap 'chmod -R u+rwX "$TMPDIR"; rm -rf "$TMPDIR"' EXIT
trap exit TERM
# A container would run outside the allocation, and Slurm could neither limit it nor end it.
export DOCKER_HOST=unix://$TMPDIR/no-docker-under-slurm

# When the agent exits, so does the job, which is all that powering off can mean here.
base64 -d <<<"$join" | RUNYARD_JOIN_TRIES=12 sh -s -- --dir "$TMPDIR/node" --cache-dir "${cache:-$TMPDIR/cache}" \
    --power-off-after "$give_up_after" --power-off-with true
