#!/bin/sh
mkdir -p /logs/verifier
if [ "$(xargs </app/names.txt)" = "fork layer pool" ]; then reward=1; else reward=0; fi
echo "$reward" | tee /logs/verifier/reward.txt
