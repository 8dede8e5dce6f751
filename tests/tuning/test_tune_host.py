"""Runs the host script on a fake tree of sys, proc and etc."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "tuning/tune_host.py"
SCHEDULER = "sys/block/nvme0n1/queue/scheduler"
NETWORK_IRQ = "proc/irq/30/smp_affinity_list"
SERVICE = "etc/systemd/system/flotilla.service.d/cores.conf"
MANAGER = "etc/systemd/system.conf.d/flotilla.conf"


def governor(core: int) -> str:
    return f"sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor"


HOST = {
    "sys/devices/system/cpu/online": "0-3",
    **{governor(core): "powersave" for core in range(4)},
    SCHEDULER: "none [mq-deadline] kyber",
    "sys/block/sda/queue/scheduler": "none [bfq]",
    NETWORK_IRQ: "0-3",
    "proc/irq/31/smp_affinity_list": "2",
    "proc/irq/32/smp_affinity_list": "0-3",
}
# A plain file keeps the choice as written, where the kernel would list all choices again.
RESTORED = HOST | {SCHEDULER: "mq-deadline"}


class TuneHost(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, text in HOST.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text + "\n")
        (self.root / "proc/irq/30/eth0-rx").mkdir()
        (self.root / "proc/irq/31/nvme0q3").mkdir()

    def tune(self, *arguments: str, status: int = 0) -> str:
        command = [sys.executable, str(SCRIPT), "--root", str(self.root), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stdout + done.stderr

    def files(self) -> dict[str, str]:
        paths = (path for top in ("sys", "proc", "etc") for path in (self.root / top).rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_text().strip() for path in paths}

    def test_show_changes_nothing_and_says_what_apply_does(self) -> None:
        shown = self.tune("show", "--cores", "2-3")
        self.assertIn("scheduler: 'mq-deadline' -> 'none'", shown)
        self.assertEqual(self.files(), HOST)
        self.assertEqual(self.tune("apply", "--cores", "2-3"), shown)
        self.assertEqual(self.tune("show", "--cores", "2-3"), "Nothing to change.\n")

    def test_apply_touches_only_our_cores_nvme_disks_and_movable_interrupts(self) -> None:
        self.tune("apply", "--cores", "2")
        files = self.files()
        self.assertIn("CPUAffinity=2\n", files.pop(SERVICE))
        self.assertEqual(files.pop(MANAGER), "[Manager]\nCPUAffinity=0-1,3")
        changed = {governor(2): "performance", SCHEDULER: "none", NETWORK_IRQ: "0-1,3"}
        self.assertEqual(files, HOST | changed)

    def test_undo_returns_to_the_state_before_the_first_apply(self) -> None:
        self.tune("apply", "--cores", "2-3")
        self.tune("apply", "--cores", "1-3")
        self.tune("undo")
        self.assertEqual(self.files(), RESTORED)
        self.assertEqual(self.tune("undo"), "")

    def test_a_refused_write_is_reported_and_the_rest_can_be_undone(self) -> None:
        (self.root / "etc/systemd").mkdir(parents=True)
        (self.root / "etc/systemd/system.conf.d").symlink_to("nowhere")
        self.assertIn(f"could not set {self.root / MANAGER}", self.tune("apply", "--cores", "3", status=1))
        self.assertIn(SERVICE, self.files())
        self.tune("undo")
        self.assertEqual(self.files(), RESTORED)

    def test_bad_core_lists_change_nothing(self) -> None:
        for cores in ("0-3", "4", "3-2", "x", "", "1-99999"):
            self.assertIn("--cores", self.tune("apply", "--cores", cores, status=2).splitlines()[-1])
        self.assertEqual(self.files(), HOST)
