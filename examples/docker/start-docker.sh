#!/bin/sh
# Starts Docker unless it is running, and waits until it answers.
docker version >/dev/null 2>&1 && exit

wait_for() {
    until "$@" >/dev/null 2>&1; do
        kill -0 $! || { tail /var/log/docker.log; exit 1; }
        sleep 0.1
    done
}

rm -rf /run/containerd /run/docker /run/docker.pid /run/docker.sock
# Docker would start containerd itself, but gives it only 15 seconds, which a busy host may not meet.
printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >/run/containerd.toml
setsid containerd --config /run/containerd.toml >/var/log/docker.log 2>&1 </dev/null &
wait_for test -S /run/containerd/containerd.sock
setsid dockerd "$@" >>/var/log/docker.log 2>&1 </dev/null &
wait_for test -S /run/docker.sock
wait_for docker version
