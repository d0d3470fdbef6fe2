"""Starts SGLang servers as children, waits until they have answered, and restarts them."""

import asyncio
import re
import signal
import socket
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from draftpod.console import duration, say
from draftpod.errors import DraftpodError
from draftpod.generate.engines.base import EngineError, Request
from draftpod.generate.engines.sglang_client import SglangEngine, is_listening
from draftpod.machine.cgroups import oom_kill_count
from draftpod.machine.child import Child, describe_exit, python_module
from draftpod.machine.hardware import Gpus
from draftpod.machine.health import nccl_env
from draftpod.model.speculation import expected_acceptance_length
from draftpod.model.target.shape import TargetShape
from draftpod.plan.host_resources import HostResources
from draftpod.plan.server.args import ServerArgs
from draftpod.workspace import Workspace

LOOPBACK = "127.0.0.1"
START_SECONDS = 45 * 60  # fp8 kernels alone can take 20 minutes to compile
POLL_SECONDS = 0.5
PORT_TRIES = 3
PORT_TAKEN = re.compile(r"already in use|EADDRINUSE|is not available", re.IGNORECASE)
EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
QUOTED_LINES = 25
WARM_UP = Request(prompt=[0, 1], max_new_tokens=8, seed=(0,))
# With only a config.json there is no tokenizer, and no image processor for a multimodal wrapper.
RANDOM_WEIGHTS = [
    "--load-format",
    "dummy",
    "--skip-tokenizer-init",
    "--json-model-override-args",
    '{"language_model_only": true}',
]


class ServerStartError(DraftpodError):
    """A server exited or hung before it had answered."""


class ServerLauncher:
    """Starts this machine's servers for one target and one sampling."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        workspace: Workspace,
        host: HostResources,
        target: TargetShape,
        sampling_params: dict[str, object],
        drafter: Path | None = None,
    ) -> None:
        self._session = session
        self._workspace = workspace
        self._target = target
        self._sampling_params = sampling_params
        self._model = str(workspace.model_folder())
        self._drafter = str(drafter) if drafter else None
        self._env = {
            **nccl_env(workspace.machine),
            **host.variables(host.loaders),
            **workspace.kernel_cache_env(),
        }
        self._loading = asyncio.Semaphore(host.loaders)
        self._cold_start = asyncio.Lock()
        self._is_cache_warm = False

    @asynccontextmanager
    async def running(self, name: str, args: ServerArgs, gpus: Gpus) -> AsyncIterator[SglangEngine]:
        """Yield the engine of a server that has answered. However the block is left, its process tree ends."""
        with ExitStack() as process:

            async def restart() -> None:
                engine.url = (await self._start(name, args, gpus, process)).url

            try:
                engine = await self._start(name, args, gpus, process)
                engine.name = name
                engine.restart = restart
                yield engine
            finally:
                # It takes seconds to free a GPU. On the loop, they would count against the servers still measured.
                await asyncio.to_thread(process.close)

    async def _start(self, name: str, args: ServerArgs, gpus: Gpus, process: ExitStack) -> SglangEngine:
        async with self._cold_start:  # servers that start together would corrupt a cold kernel cache
            if not self._is_cache_warm:
                engine = await self._start_on_free_ports(name, args, gpus, process)
                self._is_cache_warm = True
                return engine
        async with self._loading:
            return await self._start_on_free_ports(name, args, gpus, process)

    async def _start_on_free_ports(self, name: str, args: ServerArgs, gpus: Gpus, process: ExitStack) -> SglangEngine:
        """End the server that `process` holds, and start another. A port can be taken before SGLang binds it."""
        say("server", f"starting {name}", args.summary)
        for tries_left in reversed(range(PORT_TRIES)):
            await asyncio.to_thread(process.close)
            began = time.monotonic()
            oom_kills = oom_kill_count()
            port, nccl_port = _free_ports(2)
            rendezvous = Path(process.enter_context(TemporaryDirectory()))
            child = process.enter_context(self._spawn(name, args, gpus, port, nccl_port, rendezvous))
            try:
                async with asyncio.timeout(START_SECONDS):
                    engine = await self._await_answer(child, f"http://{LOOPBACK}:{port}", nccl_port, args)
                say("server", engine.url, f"{name} has answered after {duration(time.monotonic() - began)}")
                return engine
            except TimeoutError:
                failure = "never got ready"
            except EngineError as error:
                failure = str(error)
            if oom_kill_count() > oom_kills:
                failure = "ran out of RAM, and the kernel killed a process"
            if not (tries_left and PORT_TAKEN.search(child.log_tail(lines=100))):
                break
            say("server", f"starting {name} again", "its port was taken")
        await asyncio.to_thread(process.close)
        if exceptions := EXCEPTION_LINE.findall(child.log_tail(lines=100)):
            failure = f"failed with {exceptions[-1]}"
        raise ServerStartError(f"SGLang {name} {failure}.\nThe end of its log:\n{child.log_tail(QUOTED_LINES)}")

    async def _await_answer(self, child: Child, url: str, nccl_port: int, args: ServerArgs) -> SglangEngine:
        while not await is_listening(self._session, url, nccl_port):
            if child.exit_code == 128 + signal.SIGKILL:
                raise EngineError("ended with SIGKILL, which it sends its own processes after an exception")
            if child.exit_code is not None:
                raise EngineError(describe_exit(child.exit_code))
            await asyncio.sleep(POLL_SECONDS)
        streams = args.max_running_requests
        engine = await SglangEngine.connect(self._session, url, streams, self._target, self._sampling_params)
        try:
            await engine.answer(WARM_UP)  # SGLang warms up greedily, so its sampler may have yet to compile
        except EngineError as error:
            raise EngineError(f"failed its first request: {error}") from None
        return engine

    def _spawn(self, name: str, args: ServerArgs, gpus: Gpus, port: int, nccl_port: int, rendezvous: Path) -> Child:
        machine = self._workspace.machine
        arguments = args.across(len(gpus), machine.peer_to_peer).command_line(self._model, self._drafter)
        # Nothing binds the NCCL port, but the server reports it, which is how `is_listening` knows ours.
        arguments += ["--host", LOOPBACK, "--port", str(port), "--nccl-port", str(nccl_port)]
        env = self._env | machine.visible_devices_env(gpus) | loopback_env(rendezvous)
        if not self._workspace.needs_weights:
            arguments += RANDOM_WEIGHTS
            if args.speculative_num_draft_tokens:  # random drafts would never be accepted
                acceptance_length = expected_acceptance_length(args.speculative_num_draft_tokens)
                env["SGLANG_SIMULATE_ACC_LEN"] = str(acceptance_length)
                say("server", f"acceptance length {acceptance_length:.2f}", "simulated, since the weights are random")
        log = self._workspace.scratch / f"{name.replace(' ', '-')}.log"
        return Child(python_module("sglang.launch_server", *arguments), log, env)


def loopback_env(rendezvous: Path) -> dict[str, str]:
    """Return the variables that keep one start of a server off the network. Its ranks meet in the given folder."""
    return {
        "SGLANG_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # SGLang's own store would listen at the NCCL port on every interface, and it has no password.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{rendezvous}/store",
    }


def _free_ports(count: int) -> list[int]:
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
