"""What a node costs, and what its background work does to a put."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic, sleep

from ..row import ETCD, MILLION_KEYS, NATIVE, Figure, Group, Row, Side, nodes_text, three_sides
from ..tools import output_of, wait_for
from ..trial import Flags, Sample, Trial

PROBE: Flags = {"rate": 1000, **MILLION_KEYS}
RELEASE_SECONDS = 3
"""Long enough for the files that a checkpoint replaces to be freed."""
KEY_AND_VALUE_BYTES = len("/loadgen/") + 10 + 256


def _two_sides(nodes: int = 1) -> list[Side]:
    return [side for side in three_sides(nodes) if side.label in (ETCD, NATIVE)]


def _restart(trial: Trial) -> Sample:
    node = trial.cluster.nodes[0]
    node.kill()
    started = monotonic()
    node.start()
    wait_for("a restart", lambda: node.holds(trial.last_key), interval_seconds=0.005)
    return {"restart_us": (monotonic() - started) * 1e6}


def _memory(trial: Trial) -> Sample:
    node = trial.cluster.nodes[0]
    empty_bytes = node.resident_bytes()
    trial.fill()
    sleep(trial.settings.duration_seconds)
    return {"per_key_bytes": (node.resident_bytes() - empty_bytes) / int(trial.flags["keys"])}


def _idle(trial: Trial) -> Sample:
    node = trial.cluster.primary()
    started, before = monotonic(), node.cpu_seconds()
    sleep(trial.settings.duration_seconds)
    return {"idle_percent": 100 * (node.cpu_seconds() - before) / (monotonic() - started)}


def _during_compaction(trial: Trial) -> Sample:
    trial.but({"keys": int(trial.flags["keys"]) // 5}).fill()
    return trial.load_during(trial.cluster.compact)


def _during_defragmentation(trial: Trial) -> Sample:
    return trial.load_during(lambda: trial.cluster.nodes[0].call("maintenance/defragment"))


def _during_backup(trial: Trial) -> Sample:
    command = [str(trial.settings.tools.go_client), f"--endpoints={trial.cluster.nodes[0].address}", "backup"]
    return trial.load_during(lambda: output_of(command))


def _during_snapshot(trial: Trial) -> Sample:
    def join() -> None:
        node, member_id = trial.cluster.add_learner()
        wait_for("a learner to catch up", lambda: node.holds(trial.last_key, serializable=True), interval_seconds=0.05)
        trial.cluster.remove(node, member_id)

    return trial.load_during(join)


def _during_checkpoint(trial: Trial) -> Sample:
    """A busy shard checkpoints when its log outgrows its data, so this writes and compacts until every shard has."""
    shards = list((trial.cluster.nodes[0].directory / "store" / "shards").iterdir())

    def newest(shard: Path) -> str:
        return max(file.name for file in shard.glob("*.checkpoint"))

    before = [newest(shard) for shard in shards]

    def all_have_checkpointed() -> bool:
        trial.cluster.compact()
        return all(newest(shard) != was for shard, was in zip(shards, before, strict=True))

    # A tiny store's log needs large values to grow soon.
    writes = trial.but({"value-size": 64 << 10} if trial.settings.smoke else {"rate": 100_000})
    return writes.load_during(
        lambda: wait_for("checkpoints", all_have_checkpointed, interval_seconds=1), after_seconds=RELEASE_SECONDS
    )


def _worst_put(name: str, during: str, measure: Callable[[Trial], Sample], sides: Sequence[Side]) -> Row:
    figure = Figure(f"worst put during {during}", "max_us")
    return Row(name, [figure], sides, PROBE, measure, filled=True, slow=True)


def _idle_row(nodes: int) -> Row:
    figure = Figure(f"an idle primary's share of a core, {nodes_text(nodes)}", "idle_percent")
    return Row(f"idle-{nodes}", [figure], _two_sides(nodes), measure=_idle)


UPKEEP = Group(
    "upkeep",
    [
        Row(
            "restart",
            [Figure("restart after kill -9, 1M keys", "restart_us")],
            _two_sides(),
            MILLION_KEYS,
            _restart,
            filled=True,
            slow=True,
        ),
        _worst_put("backup", "a backup", _during_backup, _two_sides()),
        _worst_put("snapshot", "a follower's snapshot", _during_snapshot, _two_sides()),
        _worst_put("compaction", "a compaction", _during_compaction, _two_sides()),
        _worst_put("defragment", "defragmentation", _during_defragmentation, _two_sides()),
        _worst_put("checkpoint", "a checkpoint, at 100k puts/s", _during_checkpoint, _two_sides()[1:]),
        Row(
            "delete",
            [Figure("one delete of 1M keys", "max_us")],
            three_sides(),
            {"workload": "delete", **MILLION_KEYS},
            filled=True,
            spoils=True,
            slow=True,
        ),
        Row(
            "memory",
            [
                Figure(
                    f"resident memory for a key and value of {KEY_AND_VALUE_BYTES} B",
                    "per_key_bytes",
                )
            ],
            _two_sides(),
            # A prefix of its own gets it an empty cluster.
            {"prefix": "/per-key/", **MILLION_KEYS},
            _memory,
            spoils=True,
            slow=True,
        ),
        _idle_row(1),
        _idle_row(3),
    ],
)
