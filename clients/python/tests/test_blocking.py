import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import PATIENCE, Server, eventually

from flotilla import Client, Compacted, Compare, NotApplied, Op, OutcomeUnknown, Refused, Span


def test_keys_and_transactions(client: Client) -> None:
    revision = client.put("a/é", b"\xff")
    kv = client.get("a/é".encode())
    assert kv is not None
    assert (kv.key, kv.value, kv.mod_revision, kv.version) == ("a/é".encode(), b"\xff", revision, 1)
    assert client.get("a/é", local=True) == kv
    assert client.get("absent") is None

    claim = Op.txn([Compare.missing("a/b")], then=[Op.put("a/b", "1"), Op.range("a/é")], otherwise=[Op.add("a/b", 4)])
    won, lost = client.execute(claim), client.execute(claim)
    assert (won.succeeded, won.steps[1].kvs, lost.succeeded, lost.steps[0].sum) == (True, [kv], False, 5)
    page = client.execute(Op.range(Span.prefix("a/"), limit=1, sort_by="create_revision"))
    assert (page.kvs, page.count, page.more) == ([kv], 2, True)
    with pytest.raises(Refused, match="not a decimal") as refusal:
        client.add("a/é")
    assert refusal.value.code == 59
    assert client.delete(Span.between("a")) == 2
    client.close()
    with pytest.raises(NotApplied):
        client.get("a/b")


def test_bad_arguments_are_named() -> None:
    with pytest.raises(ValueError, match="not an endpoint"):
        Client(["a:b"])
    with pytest.raises(ValueError, match="timeout must be"):
        Client(["127.0.0.1:1"], timeout=float("nan"))
    with pytest.raises(ValueError, match="TLS needs ca"):
        Client(["https://127.0.0.1:1"])
    with pytest.raises(TypeError, match="bytes or str, not int"):
        Op.put("key", 5)  # type: ignore[arg-type]
    nested = Op.txn()
    with pytest.raises(ValueError, match="nest 128 deep"):
        for _ in range(128):
            nested = Op.txn(then=[nested])


def test_workers_take_each_job_once_and_a_key_with_a_ttl_goes(client: Client) -> None:
    jobs = [f"jobs/{number:03}".encode() for number in range(100)]
    client.execute(Op.txn(then=[Op.put(job, "") for job in jobs]))
    with ThreadPoolExecutor(8) as workers:
        taken = list(workers.map(client.take, [Span.prefix("jobs/")] * 108))
    assert sorted(kv.key for kv in taken if kv) == jobs

    client.put("brief", "", ttl=0.1)
    assert client.add("window", ttl=0.1) == 1
    eventually(lambda: not client.list(Span.prefix("")))


def test_a_scan_gives_more_than_one_chunk(client: Client) -> None:
    keys = [b"%d" % number for number in range(6)]
    for key in keys:
        client.put(key, bytes(500_000))
    assert [kv.key for kv in client.scan(Span.prefix(""))] == keys


def test_a_watch_and_a_cache_say_when_they_are_stale(client: Client, server: Server) -> None:
    client.put("flags/a", "on")
    with client.watch(Span.prefix("flags/")) as watch, client.cache(Span.prefix("flags/")) as cache:
        server.process.send_signal(signal.SIGSTOP)
        next(changes for changes in watch if changes.is_stale)
        next(status for status in cache.updates() if status.is_stale)
        server.process.send_signal(signal.SIGCONT)
        next(changes for changes in watch if not changes.is_stale)
        client.delete("flags/a")
        assert next(changes for changes in watch if changes.events).events[0].is_deletion
        revision = client.put("flags/b", "on")
        next(status for status in cache.updates() if status.revision == revision and not status.is_stale)
        assert [kv.key for kv in cache.list()] == [b"flags/b"]
        with ThreadPoolExecutor(1) as reader:
            rest = reader.submit(list, watch)
            watch.close()
            rest.result(PATIENCE)

    client.compact(revision)
    with pytest.raises(Compacted) as compacted:
        list(client.watch("flags/a", start_revision=1))
    assert compacted.value.revision == revision


def test_errors_tell_not_applied_from_unknown(client: Client, server: Server) -> None:
    client.add("n")
    hasty = Client(server.endpoints, timeout=1)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(NotApplied):
        hasty.add("n")
    server.process.send_signal(signal.SIGCONT)
    sent = Client(server.endpoints, timeout=4)
    assert sent.add("n") == 2
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    with pytest.raises(OutcomeUnknown):
        sent.add("n")


def test_leases_and_locks_end_with_their_blocks(client: Client) -> None:
    with client.lease(60) as lease:
        client.put("worker", "idle", lease=lease.id)
        assert not lease.is_lost
    assert client.get("worker") is None

    with ThreadPoolExecutor(1) as rival:
        with client.lock("printer") as first:
            second = rival.submit(client.lock, "printer")
            eventually(lambda: len(client.list(Span.prefix("printer/"))) == 2)
            first.execute(Op.put("job", "report"))
            assert not second.done()
        assert second.result(PATIENCE).fence > first.fence
    with pytest.raises(Refused):
        first.execute(Op.put("job", "late"))


def test_ctrl_c_ends_a_wait(client: Client, server: Server) -> None:
    program = (
        "import flotilla, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"flotilla.Client({server.endpoints}, timeout={PATIENCE}).lock('printer')"
    )
    with client.lock("printer"), subprocess.Popen([sys.executable, "-Pc", program], stderr=subprocess.PIPE) as waiter:
        eventually(lambda: len(client.list(Span.prefix("printer/"))) == 2)
        waiter.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in waiter.communicate(timeout=PATIENCE)[1]


def test_a_client_from_before_a_fork_says_so(client: Client, server: Server) -> None:
    client.add("n")
    cache, lease = client.cache(Span.prefix("n")), client.lease(60)
    if (child := os.fork()) == 0:
        try:
            for call in [lambda: cache.get("n"), lease.revoke]:
                with pytest.raises(RuntimeError, match="fork"):
                    call()
            assert lease.is_lost
            client.add("n")
        except RuntimeError:
            Client(server.endpoints, timeout=PATIENCE).add("n", 10)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert client.add("n") == 12
