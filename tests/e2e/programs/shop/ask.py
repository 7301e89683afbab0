import sys
from urllib.request import urlopen

for path in sys.argv[1:]:
    answer = urlopen(f"http://localhost:8080/{path}").read()
print(answer.decode())
