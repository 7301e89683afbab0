"""Keeps three terminals with programs that use /dev/tty, and tries them each time that it is asked."""

import os
import pty
import select
import signal
import termios

ASK = "import getpass\nwhile True: print(getpass.getpass('word? ')[::-1])"


def expect(terminal: int, wanted: str) -> bool:
    seen = b""
    while wanted.encode() not in seen and select.select([terminal], [], [], 15)[0]:
        seen += os.read(terminal, 4096)
    return wanted.encode() in seen


def answers(terminal: int, typed: str, wanted: str) -> bool:
    os.write(terminal, typed.encode())
    return expect(terminal, wanted)


def shell(rows: int, command: str, prompt: str) -> int:
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvpe("dash", ["dash", "-i"], {**os.environ, "PS1": "", "ASK": ASK})
    termios.tcsetwinsize(terminal, (rows, 80))
    assert answers(terminal, command + "\n", prompt)
    return terminal


plain = shell(11, "echo $((6 * 7))", "42")
nested = shell(22, "dash -i\necho $((6 * 7))", "42")
asking = shell(33, 'python3 -c "$ASK"', "word? ")
os.mkfifo("/tmp/answer")
while True:
    with open("/tmp/answer", "w") as answer:
        results = {
            "plain": answers(plain, "stty size </dev/tty\n", "11 80"),
            "nested": answers(nested, "stty size </dev/tty\n", "22 80"),
            "descriptor": answers(nested, "readlink /proc/$$/fd/10\n", "/dev/tty\r"),
            "interrupt": answers(nested, "sh -c 'echo $((6 * 7)); exec sleep 99'\n", "42")
            and answers(nested, "\x03", "^C")
            and answers(nested, "echo status $?\n", "status 130"),
            "password": answers(asking, "terces\n", "secret\r\nword? "),
        }
        print(*(f"{name}={result}" for name, result in results.items()), file=answer)
    os.unlink("/tmp/answer")
    os.mkfifo("/tmp/answer")
