"""Measurements between hosts, which are network namespaces joined by veths, shaped by `tc` and filtered by nftables."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import mpi
from programs import (
    HERE,
    LIMITS,
    PEERS,
    UCX,
    Failure,
    Measure,
    Route,
    Words,
    built,
    environment,
    named_figure,
    next_line,
    perftest,
    pick,
    preloaded,
    run,
    timing,
)

PORT = 7000
RAILS = [200, 400]
SHARED_LINK = 400
SENDERS = 8
ALLREDUCE_LINK = 1000
# Only what any two hosts need.
DEFAULTS = {"LANEWIRE_DEVICES": "all", "LANEWIRE_SECRET": "comparison"}
# UCX finds its devices in /sys, which shows those of the namespace that mounted it.
MOUNT_SYS = 'mount -t sysfs sysfs /sys; exec "$@"'
OWN_SYS = ["unshare", "--mount", "sh", "-ec", MOUNT_SYS, "sh"]


class Host:
    """A network namespace. Closing the stack removes it, and ends every program started in it."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.entry: Words = []
        script = "ip link set lo up; echo $$; exec sleep 60"
        self.pid = next_line(self.start(["unshare", "--net", "sh", "-ec", script]))
        self.entry = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def start(self, command: Words, **settings: str) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [*LIMITS, *self.entry, *command],
            env=environment(**settings),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.terminate)
        return process

    def run(self, command: Words, **settings: str) -> str:
        return run([*self.entry, *command], **settings)

    def shell(self, script: str) -> str:
        return self.run(["sh", "-ec", script])

    def link(self, other: "Host", number: int, megabits: int | None = None) -> None:
        """Join the two as 10.0.N.1 and 10.0.N.2. The rate limit applies from this host to the other."""
        device = f"link{number}"
        self.shell(f"ip link add {device} type veth peer {device} netns {other.pid}")
        for end, host in enumerate([self, other], 1):
            host.shell(
                f"ip address add 10.0.{number}.{end}/24 dev {device}; ip link set {device} up"
            )
        if megabits:
            self.shape(number, megabits)

    def shape(self, number: int, megabits: int) -> None:
        self.shell(
            f"tc qdisc add dev link{number} root tbf rate {megabits}mbit burst 128k latency 20ms"
        )


@contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    with ExitStack() as stack:
        yield [Host(stack) for _ in range(count)]


def settings(transport: str) -> dict[str, str]:
    """These cases measure recovery, congestion control and striping, so the cipher's cost is kept out of them."""
    return DEFAULTS | {"LANEWIRE_ENCRYPT": "0", "LANEWIRE_TRANSPORTS": transport}


def bench(flags: str) -> Words:
    return [built() / "lanewire", "bench", *flags.split()]


def bandwidth(host: Host, flags: str, transport: str) -> float:
    output = host.run(bench(f"tag-bw --size 1M --json {flags}"), **settings(transport))
    return pick(list(map(json.loads, output.splitlines())), {"transport": transport})


def listen(far: Host, **settings: str) -> str:
    """Start a listener, and return the flag that reaches it."""
    server = far.start(bench(f"--listen 0.0.0.0:{PORT}"), **settings)
    while server.poll() is None and not far.shell(f"ss -Htl sport = {PORT}"):
        time.sleep(0.005)
    return f"--connect 10.0.0.2:{PORT}"


def bandwidth_between(near: Host, far: Host, transport: str, flags: str) -> float:
    return bandwidth(near, f"{listen(far, **settings(transport))} {flags}", transport)


def between_hosts(measure: Callable[[Host, Host], float]) -> Measure:
    def on_one_link() -> float:
        with hosts(2) as (near, far):
            near.link(far, 0)
            return measure(near, far)

    return on_one_link


def at_defaults(test: str, size: int, flags: str) -> Measure:
    """The figure counts only if Lanewire chose tcp, and encrypted it."""

    def measure(near: Host, far: Host) -> float:
        words = f"{test} --size {size} --json {timing(size)} {flags} {listen(far, **DEFAULTS)}"
        rows = list(map(json.loads, near.run(bench(words), **DEFAULTS).splitlines()))
        return pick(rows, {"transport": "tcp", "encrypted": True})

    return between_hosts(measure)


def perftest_at_defaults(test: str, size: int, count: int, unit: str) -> Measure:
    """UCX is held to tcp, which it takes between real hosts. It would see that these two share their memory."""

    def measure(near: Host, far: Host) -> float:
        route = Route(
            [*near.entry, *OWN_SYS], [*far.entry, *OWN_SYS], "link0", "10.0.0.2"
        )
        run_once = perftest("tcp", test, size, count, unit, route)
        # In about one run of four, its server closes the connection before the client has finished.
        for _ in range(4):
            with suppress(Failure):
                return run_once()
        return run_once()

    return between_hosts(measure)


def mpi_figure(near: Host, far: Host, flags: str, name: str, **settings: str) -> float:
    """One rank of `mpi_bench` runs on each host, and each host has one core."""
    near_core, far_core = map(str, sorted(os.sched_getaffinity(0))[:2])
    words = f"--allow-run-as-root -n 2 --bind-to none --host 10.0.0.1,10.0.0.2 {flags}"
    agent: Words = ["--prtemca", "plm_ssh_agent", HERE / "remote"]
    pinned: Words = [*OWN_SYS, "taskset", "--cpu-list", near_core, PEERS / "mpirun"]
    output = near.run(
        [*pinned, *words.split(), *agent, built() / "mpi_bench", name],
        FAR_HOST=far.pid,
        FAR_CORE=far_core,
        UCX_NET_DEVICES="link0",
        **settings,
    )
    return named_figure(output, name)


def mpi_at_defaults(name: str) -> Measure:
    return between_hosts(
        lambda near, far: mpi_figure(
            near, far, UCX, name, **preloaded(), LANEWIRE_DEVICES="all"
        )
    )


def best_mpi_rival(name: str) -> Measure:
    rivals = [
        flags.replace("_include lo", "_include link0")
        for flags in (mpi.DEFAULTS["tcp"] | mpi.TUNED["tcp"]).values()
    ]
    best = min if name.startswith("lat_") else max
    return between_hosts(
        lambda near, far: best(mpi_figure(near, far, flags, name) for flags in rivals)
    )


def allreduce_share() -> float:
    """Four ranks on each of two hosts. Each host must send the array's bytes once, so the link allows no less time than that takes."""
    with hosts(2) as (near, far), tempfile.TemporaryDirectory() as folder:
        near.link(far, 0, ALLREDUCE_LINK)
        far.shape(0, ALLREDUCE_LINK)
        program: Words = [built() / "examples" / "long_allreduce", folder]
        ranks = [
            host.start([*program, str(rank), "8"], **DEFAULTS)
            for rank, host in enumerate([near, far] * 4)
        ]
        output = "".join(rank.communicate()[0] for rank in ranks)
    if any(rank.returncode for rank in ranks):
        raise Failure(f"a rank failed:\n{output}")
    return 100 * named_figure(output, "allreduce") / ALLREDUCE_LINK


def at_mtu_1500(measure: Callable[[Host], float]) -> Measure:
    def on_narrow_loopback() -> float:
        with hosts(1) as (host,):
            host.shell("ip link set lo mtu 1500")
            return measure(host)

    return on_narrow_loopback


def udp_bandwidth(flags: str) -> Measure:
    return at_mtu_1500(lambda host: bandwidth(host, f"--seconds 0.2 {flags}", "udp"))


def gso_floor() -> Measure:
    name = "udp_bw_mtu1500"
    return at_mtu_1500(
        lambda host: named_figure(host.run([built() / "floors", name]), name)
    )


def rxd() -> Measure:
    """libfabric's reliable layer over its UDP provider, through Open MPI."""
    flags = f"--allow-run-as-root -n 2 --bind-to core {mpi.DEFAULTS['udp']['libfabric rxd']}"

    def measure(host: Host) -> float:
        program: Words = [built() / "mpi_bench", "bw_1m"]
        output = host.run([PEERS / "mpirun", *flags.split(), *program])
        return named_figure(output, "bw_1m")

    return at_mtu_1500(measure)


def lossy(percent: int, megabits: int | None) -> Measure:
    """Packets are lost in both directions. Without loss, the same rule looks at each and drops none."""
    rule = f"numgen random mod 100 < {percent} drop"
    chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"

    def measure() -> float:
        with hosts(2) as (near, far):
            near.link(far, 0, megabits)
            for host in (near, far):
                host.shell("ip link set link0 gso_max_segs 1")
                host.run(["nft", f"table ip loss {{ {chain}; }}"])
            return bandwidth_between(near, far, "udp", "--window 4 --seconds 0.3")

    return measure


def two_rails(near: Host, far: Host) -> None:
    for number, megabits in enumerate(RAILS):
        near.link(far, number, megabits)


def rails(transport: str) -> Measure:
    """In Mbit/s of payload."""

    def measure() -> float:
        with hosts(2) as (near, far):
            two_rails(near, far)
            mebibytes = bandwidth_between(
                near, far, transport, "--window 8 --seconds 1"
            )
            return mebibytes * (8 << 20) / 1e6

    return measure


def flood(
    near: Host, far: Host, transport: str, senders: int, seconds: float
) -> subprocess.Popen[str]:
    """Start the `flood` example, and return its receiver once every sender's messages arrive."""
    program = built() / "examples" / "flood"
    words: Words = [program, "receive", f"0.0.0.0:{PORT}", str(senders), str(seconds)]
    receiver = far.start(words, **settings(transport))
    next_line(receiver)
    for _ in range(senders):
        near.start([program, "send", f"10.0.0.2:{PORT}"], **settings(transport))
    next_line(receiver)
    return receiver


def figures(receiver: subprocess.Popen[str]) -> str:
    return "\n".join(next_line(receiver) for _ in range(3))


def pause_after_cut(transport: str) -> Measure:
    """The longest time without a message when the faster rail is cut."""

    def measure() -> float:
        with hosts(2) as (near, far):
            two_rails(near, far)
            receiver = flood(near, far, transport, 1, 1.2)
            time.sleep(0.7)
            far.shell("ip link set link1 down")
            return named_figure(figures(receiver), "pause_seconds")

    return measure


@cache
def incast() -> tuple[float, float]:
    """The senders' total in Mbit/s, and the slowest one's part of an equal share. The queue is in a router."""
    with hosts(3) as (near, router, far):
        near.link(router, 1)
        router.link(far, 0, SHARED_LINK)
        router.shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
        near.shell("ip route add default via 10.0.1.2")
        far.shell("ip route add default via 10.0.0.1")
        output = figures(flood(near, far, "udp", SENDERS, 2))
    total = named_figure(output, "megabits")
    return total, named_figure(output, "least_megabits") / (total / SENDERS)
