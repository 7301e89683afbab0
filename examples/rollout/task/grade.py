"""Prints the share of the functions that are right."""

import stats

VALUES = [9.0, 1.0, 2.0]
CHECKS = [stats.mean(VALUES) == 4, stats.median(VALUES) == 2, stats.spread(VALUES) == 8]
print(sum(CHECKS) / len(CHECKS))
