#!/bin/sh
if [ "$(cat /app/motto.txt)" = "start once, fork often" ]; then reward=1; else reward=0; fi
echo "$reward" >/logs/verifier/reward.txt
