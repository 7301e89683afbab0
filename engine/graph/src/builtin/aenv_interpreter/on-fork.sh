#!/bin/bash
# Tells the interpreter that it is in a new sandbox, or starts it if the sandbox came from files alone.
set -uo pipefail

log=/tmp/aenv-interpreter.log
connection_refused=7
call() { curl --silent --fail --noproxy '*' "${@:2}" "http://127.0.0.1:49999$1"; }

env -0 | call /aenv/forked --header 'Content-Type: application/octet-stream' --data-binary @-
status=$?
[ "$status" = "$connection_refused" ] || exit "$status"

setsid /usr/bin/python3 -P -m aenv_interpreter </dev/null >"$log" 2>&1 &
until call /health; do
    kill -0 $! 2>/dev/null || { cat "$log"; exit 1; }
    sleep 0.1
done
