"""verifiers runs one rollout whose agent reads a page that a sandbox serves on an exposed port.

The agent runs on this host: verifiers reaches one in a sandbox only through a public tunnel.
"""

import asyncio
import json
import sys

import verifiers.v1 as vf
from verifiers.v1.runtimes import provision_runtime
from verifiers.v1.runtimes.e2b import E2BConfig

__all__ = ["ReadingHarness"]

AGENT = """
page=$(curl --silent --show-error --fail --retry 20 --retry-delay 1 "$PAGE") || exit
curl --silent --show-error --fail "$MODEL/chat/completions" -H "Authorization: Bearer $KEY" \\
    --json '{"model": "scripted", "messages": [{"role": "user", "content": "'"$page"'"}]}'
"""


class ReadingHarness(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, tool_interception_url=None):
        return await runtime.run_program(["sh", "-c", AGENT], {"PAGE": data.prompt, "MODEL": endpoint, "KEY": secret})


class Reading(vf.Task):
    @vf.reward
    async def has_read_it(self, trace):
        return float(trace.last_reply == "I read: from the sandbox")


async def main(image, model):
    async with provision_runtime(E2BConfig(image=image, cpu=1, memory=0.125)) as sandbox:
        await sandbox.write("page", b"from the sandbox")
        await sandbox.run_background(["httpd", "-f", "-p", "8000"], {}, "log")
        url = await sandbox.expose(8000)
        config = vf.AgentConfig(
            harness=vf.HarnessConfig(id="verifiers_rollout"),
            runtime=vf.SubprocessConfig(),
            model="scripted",
            client=vf.EvalClientConfig(base_url=model, api_key_var="MODEL_KEY"),
        )
        async with vf.Agent(config) as agent:
            trace = await agent.run(Reading(vf.TaskData(prompt=f"{url}/page")))
    print(json.dumps({"url": url, "reward": trace.reward, "errors": [str(error) for error in trace.errors]}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
