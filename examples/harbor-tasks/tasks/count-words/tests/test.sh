#!/bin/sh
mkdir -p /logs/verifier
if [ "$(cat /app/answer.txt)" = "7" ]; then reward=1; else reward=0; fi
echo "$reward" | tee /logs/verifier/reward.txt
