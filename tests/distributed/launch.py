"""`make launch`: a real `ray up cluster/machines.yaml` on three test hosts, from a fourth that acts as the client.

Each host has its own SSH server, disk, and network and process namespaces. A bridge connects them, with no external
route. This runs the commands of docs/cluster.md verbatim, and then disconnects a host during a training run.
It needs Linux, root, openssh-server, rsync and iproute2.
"""

import json
import platform
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from tests.support import ROOT, assert_same_model, make_views, write_table

ADDRESSES = {"laptop": "192.0.2.1", "head": "192.0.2.10", "worker1": "192.0.2.11", "worker2": "192.0.2.12"}
LONG_RUN = "--data /mnt/shared/rows.parquet --recipe paper --epochs 1000,200 --checkpoint-every 0"


def run_command(*command):
    subprocess.run([str(argument) for argument in command], check=True)


def wait_until(condition, description, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {description}"
        time.sleep(0.5)
    return result


class Host:
    def __init__(self, name, scratch, stack):
        self.name, self.home, self.exports = name, scratch / name / "me", ""
        self.install_environment(scratch / "key.pub")
        namespaces = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        script = [Path(__file__).with_name("host.sh"), name, self.home.parent, scratch / "shared"]
        command = [*namespaces, *script, sysconfig.get_path("purelib")]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert (line := self.process.stdout.readline()) == "ready\n", line
        (self.init_process,) = psutil.Process(self.process.pid).children()
        stack.callback(self.kill_processes)
        run_command("ip", "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", self.init_process.pid)
        run_command("ip", "link", "set", name, "master", "switch", "up")
        assert self.start_shell(f"ip address add {ADDRESSES[name]}/24 dev eth0 && ip link set eth0 up").wait() == 0

    def install_environment(self, public_key):
        """Create a virtual environment that reuses this one's packages, with pip configured to use no index."""
        venv, python = self.home / "tmlc-venv", f"python{sysconfig.get_python_version()}"
        (venv / f"lib/{python}/site-packages").mkdir(parents=True)
        (venv / "bin").mkdir()
        files = {
            venv / f"lib/{python}/site-packages/shared_packages.pth": "/srv/packages\n",
            venv / "pip.conf": "[install]\nno-index = true\nno-build-isolation = false\nquiet = 1\n",
            venv / "bin/ray": "#!/srv/me/tmlc-venv/bin/python\nfrom ray.scripts.scripts import main\nmain()\n",
            venv / "bin/pip": '#!/bin/sh\nexec /srv/me/tmlc-venv/bin/python -m pip "$@"\n',
            self.home / ".bashrc": f"export PATH={sys.base_prefix}/bin:$PATH\n",
            self.home / ".ssh/authorized_keys": public_key.read_text(),
        }
        for file, text in files.items():
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
            file.chmod(0o755)

    def start_shell(self, command, **options):
        env = {"HOME": "/srv/me", "PATH": "/srv/me/tmlc-venv/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
        nsenter = ["nsenter", "--target", str(self.init_process.pid), "--net", "--mount", "--uts", "--pid"]
        script = f"cd ~/checkout 2>/dev/null || cd; {self.exports}{command}"
        return subprocess.Popen([*nsenter, "bash", "-c", script], env=env, stdin=subprocess.DEVNULL, **options)

    def run_checked(self, command):
        print(f"\n{self.name}$ {command}", flush=True)
        if command.startswith("export "):
            self.exports += f"{command}; "
        elif command.startswith("ray up"):  # it lists every file and SSH command
            command += " > ~/up.log 2>&1 && grep -a 'New status' ~/up.log || { cat ~/up.log; false; }"
        assert self.start_shell(command).wait() == 0, command

    def capture_output(self, command):
        return self.start_shell(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).communicate()[0]

    def is_training(self):
        for process in self.init_process.children(recursive=True):
            with suppress(psutil.Error):
                if "RayTrainWorker" in " ".join(process.cmdline()):
                    return True
        return False

    def kill_processes(self):
        """Kill the namespace's init process. The kernel then kills the others."""
        self.init_process.kill()
        self.process.wait()
        print(f"Stopped {self.name}, process {self.init_process.pid}.", flush=True)


def prepare_laptop(laptop, scratch):
    """Copy the SSH key and the checkout to the laptop, and write data to the shared directory."""
    shutil.copy(scratch / "key", laptop.home / ".ssh/tmlc")
    ignored = shutil.ignore_patterns(".*", "runs", "build", "dist", "__pycache__", "*.egg-info")
    file = shutil.copytree(ROOT, laptop.home / "checkout", ignore=ignored) / "cluster/machines.yaml"
    file.write_text(file.read_text().replace("  - ray stop\n", "").replace("3.14.8", platform.python_version()))
    assert "ray stop" not in file.read_text()
    assert laptop.start_shell(f"{sys.base_prefix}/bin/python3 -m venv --without-pip ~/tmlc-venv").wait() == 0
    write_table(scratch / "shared/rows.parquet", *make_views([600, 300, 60]))
    write_table(scratch / "shared/new.parquet", make_views([20, 20, 20], seed=1)[0])


def run_documented_commands(laptop, results):
    text = (ROOT / "docs/cluster.md").read_text()
    for command in re.search(r"## Your own machines.*?```bash\n(.*?)```", text, re.DOTALL)[1].splitlines():
        if "ray status" in command:  # the docs instruct the user to repeat it until every machine is listed
            wait_until(lambda: re.search(r"Active:\s+3 ", laptop.capture_output(command)), "the workers")  # noqa: B023
        laptop.run_checked(command)
    training = json.loads((results / "first/metrics.json").read_text())["training"]
    predictions = pq.read_table(results / "first.parquet")["prediction"].to_pylist()
    correct = sum(label == row // 20 for row, label in enumerate(predictions))
    print(f"\nTrained by {training['workers']} workers. {correct} of {len(predictions)} new rows are correct.")
    assert (training["workers"], len(predictions)) == (2, 60) and correct > 54


def disconnect_training_host(hosts, results):
    laptop, command = hosts["laptop"], f"ray job submit -- python jobs/train.py {LONG_RUN} --out cut --workers 2"
    print(f"\nlaptop$ {command}", flush=True)
    job = laptop.start_shell(command)
    wait_until((results / "cut/checkpoint.safetensors").exists, "a checkpoint")
    training = [host.name for host in hosts.values() if host.is_training()]
    assert len(training) == 2, training
    run_command("ip", "link", "set", training[-1], "down")
    print(f"\n*** Training runs on {' and '.join(training)}. {training[-1]} is now disconnected. ***\n", flush=True)
    start = time.monotonic()
    assert job.wait(900) == 0
    print(f"\nThe run finished {time.monotonic() - start:.0f} s after the disconnection.")
    laptop.run_checked(f"python -m tmlc_dist train {LONG_RUN} --out /mnt/shared/tmlc/uncut --local 2>/dev/null")
    assert_same_model(results / "cut", results / "uncut")
    print("\nIts model equals that of one uninterrupted process.")


def main():
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] in ([], ["lo"]), (
        "Run this in a separate network namespace, as `make launch` does."
    )
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "shared").mkdir()
        run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / "key")
        run_command("ip", "link", "add", "switch", "up", "type", "bridge")
        hosts = {name: Host(name, scratch, stack) for name in ADDRESSES}
        prepare_laptop(hosts["laptop"], scratch)
        hosts["head"].run_checked("getent hosts $(hostname); ip route")
        try:
            run_documented_commands(hosts["laptop"], scratch / "shared/tmlc")
            disconnect_training_host(hosts, scratch / "shared/tmlc")
        except Exception:
            print(hosts["head"].capture_output("tail -n 40 /tmp/ray/session_latest/logs/monitor.*"))
            raise
    print("The launch passed.")


if __name__ == "__main__":
    main()
