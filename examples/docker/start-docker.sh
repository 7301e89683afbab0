#!/bin/sh
# Starts Docker unless it is running, and waits until it answers.
docker version >/dev/null 2>&1 && exit
rm -rf /run/docker /run/docker.pid
setsid dockerd "$@" >/var/log/docker.log 2>&1 </dev/null &
until docker version >/dev/null 2>&1; do
    kill -0 $! || { tail /var/log/docker.log; exit 1; }
    sleep 0.1
done
