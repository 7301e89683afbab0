"""SWE-ReX's Docker deployment mends a repository in the image that is given, in one shell session."""

import asyncio
import sys

from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import BashAction, CreateBashSessionRequest, ReadFileRequest, WriteFileRequest


async def main() -> None:
    deployment = DockerDeployment(image=sys.argv[1])
    await deployment.start()
    try:
        runtime = deployment.runtime
        await runtime.create_session(CreateBashSessionRequest(startup_timeout=30))
        await runtime.run_in_session(BashAction(command="cd /testbed"))
        test = BashAction(command="python3 -B -m pytest -q", check="silent")
        before = await runtime.run_in_session(test)
        source = (await runtime.read_file(ReadFileRequest(path="/testbed/calc.py"))).content
        await runtime.write_file(WriteFileRequest(path="/testbed/calc.py", content=source.replace("a - b", "a + b")))
        after = await runtime.run_in_session(test)
    finally:
        await deployment.stop()
    print(f"the tests exited with {before.exit_code} and then {after.exit_code}")


asyncio.run(main())
