#!/usr/bin/python3
"""`shop add ITEM` puts it in the cart, and `shop checkout` commits the cart. Both print the orders."""

import sys
from urllib.request import urlopen

verb, *item = sys.argv[1:]
with urlopen(f"http://localhost:8080/{verb}", data=" ".join(item).encode()) as answer:
    print(answer.read().decode())
