"""Orders its arguments from the shop, and prints all the orders so far."""

import os
import sys
from urllib.request import urlopen

with urlopen(os.environ["SHOP_URL"], data=" ".join(sys.argv[1:]).encode()) as answer:
    print(answer.read().decode())
