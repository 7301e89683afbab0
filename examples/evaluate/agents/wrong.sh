#!/bin/sh
# Changes the source, and mends nothing.
echo "# Looks fine to me." >>"$SOURCE"
