# shellcheck shell=sh
# Goes before a job's command as one line, so each statement here ends in `;` or in a keyword.
# Every call has its errors discarded, which also keeps it out of `set -x`. A last argument of `$_` keeps that variable.

# Usage: _runyard_counts STATUS LINE
# Succeeds if the status is a failure that must end the command. With a line other than 0, it notes that for the agent.
_runyard_counts() {
    case $- in *e*) ;; *) return 1 ;; esac;
    if [ -e "${_runyard_job:-}/stopping" ]; then set +e; return 1; fi;
    case $1 in 0 | 141) return 1 ;; esac;
    if [ "$2" != 0 ]; then echo "$1 $2" >>"$_runyard_job/failed.$$" || :; fi;
};

_runyard_forget() {
    true >"$_runyard_job/failed.$$" || :;
};

_runyard_pass() {
    return "$1";
};

# Usage: _runyard_open STATUS
# Each stage of a pipe is a process of its own, and writes how it ended to a file. `$$` would not tell two subshells apart.
_runyard_open() {
    IFS=' ' read -r _runyard_pipe _runyard_rest </proc/self/stat || _runyard_pipe=$$;
    _runyard_pipe=$_runyard_job/pipe.$_runyard_pipe;
    true >"$_runyard_pipe" || _runyard_pipe=/dev/null;
    return "$1";
};

# Usage: _runyard_stage STATUS PLACE LINE KIND
# The kind is `grep`, `reader` for another program that may end before its input does, or `other`.
_runyard_stage() {
    # Expanded now, since a pipe within the stage sets the variable anew.
    # shellcheck disable=SC2064
    trap "{ _runyard_end_stage \$? $2 $3 $4 ${_runyard_pipe##*/}; } 2>/dev/null" EXIT;
    return "$1";
};
_runyard_end_stage() {
    _runyard_status=0;
    # With 1, grep says only that no line matched.
    if [ "$1 $4" = '1 grep' ]; then _runyard_forget; elif _runyard_counts "$1" "$3"; then _runyard_status=$1; fi;
    echo "$_runyard_status $2 $4" >>"$_runyard_job/$5" || :;
};

# Usage: _runyard_close STATUS
# Returns the first failure among the stages. One that came after a later stage had read enough is none.
_runyard_close() {
    _runyard_reader=0;
    while IFS=' ' read -r _runyard_status _runyard_place _runyard_kind; do
        if [ "$_runyard_place" -lt "$_runyard_reader" ]; then
            _runyard_forget;
        elif [ "$_runyard_status" != 0 ]; then
            return "$_runyard_status";
        elif [ "$_runyard_kind" != other ]; then
            _runyard_reader=$_runyard_place;
        fi;
    done <"$_runyard_pipe";
    return "$1";
};

# bash turns `set -e` off within `$(…)`. `_runyard_flags` is the `$-` outside.
_runyard_inherit() {
    case ${_runyard_flags:-} in *e*) set -e ;; esac;
};

# Usage: _runyard_wait [PID...]
# `wait` tells only of the last job that it is given, and of none if it is given none. 127 is for another shell's job.
_runyard_wait() {
    {
        _runyard_failure=0;
        _runyard_status=0;
        for _runyard_pid in "$@"; do
            wait "$_runyard_pid" && _runyard_status=0 || _runyard_status=$?;
            if _runyard_job_counts $_runyard_status 0; then _runyard_failure=$_runyard_status; fi;
        done;
        if [ $_runyard_failure != 0 ]; then return $_runyard_failure; fi;
        if [ $# != 0 ]; then return $_runyard_status; fi;
        for _runyard_pid in ${_runyard_jobs:-}; do
            wait "${_runyard_pid%:*}" && _runyard_status=0 || _runyard_status=$?;
            if [ $_runyard_status != 127 ] && _runyard_job_counts $_runyard_status "${_runyard_pid#*:}"; then
                return $_runyard_status;
            fi;
        done;
        _runyard_jobs=;
        wait;
    } 2>/dev/null;
};
# A script that kills may have ended the job itself, by HUP, INT, KILL or TERM.
_runyard_job_counts() {
    case ${_runyard_kills:-}$1 in yes129 | yes130 | yes137 | yes143) return 1 ;; esac;
    _runyard_counts "$@";
};

# BusyBox counts lines from 0.
_runyard_first=${LINENO:-1};
# dash has neither. It stops all the same, and only cannot say where. A sourced file's lines are not the command's.
# shellcheck disable=SC2016,SC3028,SC3047,SC3049
command trap '{ _runyard_status=$?; [ -f "${BASH_SOURCE:-}" ] || _runyard_counts $_runyard_status $((LINENO + 1 - _runyard_first)) || :; } 2>/dev/null' ERR 2>/dev/null || :;
# shellcheck disable=SC3041
if [ -n "${BASH_VERSION:-}" ]; then set -E; fi;
set -e;
