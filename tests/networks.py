"""Machines made of namespaces: each has its own network, mounts and processes, and no route out."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from archives import started
from servers import eventually

_APART = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Machine:
    def __init__(self, holder):
        children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")
        eventually(lambda: holder.poll() is not None or children.read_text(), 20)
        assert holder.poll() is None, holder.stderr.read()
        self.pid = int(children.read_text())
        eventually(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n", 20)
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *words):
        enter = ["nsenter", "--target", self.pid, "--user", "--preserve-credentials", "--net", "--mount", "--pid"]
        return [*map(str, enter), f"--wdns={Path.cwd()}", *map(str, words)]

    def run(self, *words, check=True, **options):
        done = subprocess.run(self.command(*words), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
        assert (done.returncode == 0 or not check) and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    def processes(self, title):
        """Their ids, as seen from outside."""
        found, own = [], Path(f"/proc/{self.pid}/ns/pid").readlink()
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "ns/pid").readlink() == own and title.encode() in (folder / "cmdline").read_bytes():
                    found.append(int(folder.name))
        return found

    def attempts_to_leave(self):
        """How often something has looked for a route that is not there."""
        counts = self.run("nstat", "--ignore", "--zeros", "--noupdate", "IpOutNoRoutes", "Ip6OutNoRoutes").stdout
        return sum(int(line.split()[1]) for line in counts.splitlines()[1:])

    def pull_the_plug(self):
        os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def machine(beside=None):
    """One that is beside another can be wired to it."""
    user = ["nsenter", "--target", beside.pid, "--user", "--preserve-credentials"] if beside else []
    with started(*user, "unshare", *([] if beside else ["--map-root-user"]), *_APART, "sleep", "infinity") as holder:
        yield Machine(holder)


def wire(first, second, addresses):
    enter = ["nsenter", "--target", str(first.pid), "--user", "--preserve-credentials", "--net"]
    subprocess.run([*enter, *f"ip link add eth0 type veth peer name eth0 netns {second.pid}".split()], check=True)
    for each, address in zip((first, second), addresses, strict=True):
        each.run("ip", "address", "add", f"{address}/32", "dev", "lo")  # the wire goes when either end does
        each.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        each.run("ip", "link", "set", "eth0", "up")
