# shellcheck shell=sh
# Goes before a job's command as one line, so each statement here ends in `;` or in a keyword.

# Usage: _runyard_counts STATUS LINE
# Succeeds if the status is a failure that must end the command, and then notes it for the agent.
_runyard_counts() {
    case $- in *e*) ;; *) return 1 ;; esac;
    if [ -e "${_runyard_job:-}/stopping" ]; then set +e; return 1; fi;
    case $1 in 0 | 141) return 1 ;; esac;
    echo "$1 $2" 2>/dev/null >>"$_runyard_job/failed.$$" || :;
};

# A stage of a pipe is a process of its own, and tells the main shell with a signal that nothing else sends.
_runyard_stage() {
    if _runyard_counts "$@"; then kill -s SYS $$; fi;
};
_runyard_end() {
    _runyard_status=1;
    read -r _runyard_status _ <"$_runyard_job/failed.$$" || :;
    exit "$_runyard_status";
};

# For the left side of `&&`.
_runyard_step() {
    if _runyard_counts "$@"; then exit "$1"; fi;
    return "$1";
};

# A plain `wait` succeeds however the background jobs have ended. 127 is for a job that is another shell's.
_runyard_wait() {
    for _runyard_pid in ${_runyard_jobs:-}; do
        _runyard_status=0;
        wait "${_runyard_pid%:*}" 2>/dev/null || _runyard_status=$?;
        if [ $_runyard_status != 127 ]; then _runyard_step $_runyard_status "${_runyard_pid#*:}" || :; fi;
    done;
    _runyard_jobs=;
    wait;
};

trap _runyard_end SYS;
# BusyBox counts lines from 0.
_runyard_first=${LINENO:-1};
# dash has neither. It stops all the same, and only cannot say where.
# shellcheck disable=SC2016,SC3047
command trap '_runyard_counts $? $((LINENO + 1 - _runyard_first)) || :' ERR 2>/dev/null || :;
# shellcheck disable=SC3041
if [ -n "${BASH_VERSION:-}" ]; then set -E; fi;
set -e;
