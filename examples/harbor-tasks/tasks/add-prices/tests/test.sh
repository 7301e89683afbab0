#!/bin/sh
if [ "$(cat /shop/total.txt)" = "${EXPECTED:?}" ]; then reward=1; else reward=0; fi
echo "$reward" >/logs/verifier/reward.txt
