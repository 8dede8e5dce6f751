package compat

import (
	"bufio"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// forEachEtcdctl names each subtest for the variable that gives its program.
func forEachEtcdctl(t *testing.T, run func(t *testing.T)) {
	t.Parallel()
	t.Run("COMPAT_ETCDCTL_3_4", run)
	t.Run("COMPAT_ETCDCTL_3_7", run)
}

func etcdctl(t *testing.T, s *server, arguments string) *exec.Cmd {
	fixed := []string{"--endpoints=" + s.url, "--dial-timeout=60s", "--command-timeout=60s"}
	return exec.CommandContext(patiently(t), program(t, filepath.Base(t.Name())), append(fixed, strings.Fields(arguments)...)...)
}

// expect runs etcdctl, and returns the groups that pattern captures in what it prints.
func expect(t *testing.T, s *server, arguments, pattern string) []string {
	t.Helper()
	output, err := etcdctl(t, s, arguments).CombinedOutput()
	groups := regexp.MustCompile(pattern).FindStringSubmatch(string(output))
	if err != nil || groups == nil {
		t.Fatalf("etcdctl %s: %v; wanted %s in:\n%s", arguments, err, pattern, output)
	}
	return groups[1:]
}

func TestEtcdctlPrintsWhatItPrintsForEtcd(t *testing.T) {
	forEachEtcdctl(t, comparePrinting)
}

func comparePrinting(t *testing.T) {
	p := newPair(t, startFlotilla(t), overGRPC)
	for _, line := range []string{
		"put a 1", "put b 2", "put a 3 --prev-kv", "get a", "get a --rev=2 --print-value-only", "get a c --order=DESCEND",
		"get a --from-key --keys-only --limit=1", "get a --consistency=s", "del b --prev-kv", "del missing",
		"txn <value(\"a\") = \"3\"\n\nput c 4\nget a\n\nput c 5\n\n",
		"compaction 3", "get a --rev=2", "watch a --rev=2", "put a 1 --lease=1234", "lease timetolive 1234", "lease list",
		"lock name -- echo held", "alarm list", "alarm disarm",
		"user add root:secret", "user grant-role root root", "role add reader", "role grant-permission reader read a --prefix",
		"user add alice:secret", "user grant-role alice reader", "user list", "user get alice", "role get reader", "role list",
		"auth enable", "get a", "--user=alice:secret get a", "--user=alice:secret put a 1", "--user=alice:wrong get a",
		"--user=root:secret auth status", "--user=root:secret auth disable", "del a --from-key",
	} {
		p.note("etcdctl %s", line)
		arguments, input, _ := strings.Cut(line, "<")
		var answers [2]string
		for index, s := range p.sides {
			command := etcdctl(t, s.server, arguments)
			var complaints strings.Builder
			command.Stdin, command.Stderr = strings.NewReader(input), &complaints
			output, err := command.Output()
			answers[index] = fmt.Sprint(string(output), regexp.MustCompile(`(?m)^Error: .*`).FindString(complaints.String()), err)
		}
		p.agree(answers)
	}
}

func TestEtcdctlOperatesACluster(t *testing.T) {
	forEachEtcdctl(t, operateCluster)
}

func operateCluster(t *testing.T) {
	servers := startFlotillaCluster(t, 3, steadyElections)
	follower := aFollower(t, servers)
	lease := expect(t, follower, "lease grant 600", `lease (\w+) granted with TTL\(600s\)`)[0]
	expect(t, follower, "put key value --lease="+lease, "OK")
	expect(t, follower, "lease keep-alive --once "+lease, `keepalived with TTL\(600\)`)
	expect(t, follower, "lease timetolive --keys "+lease, `attached keys\(\[key\]\)`)

	watch := etcdctl(t, follower, "watch key --rev=1")
	lines := bufio.NewScanner(must(watch.StdoutPipe()))
	check(t, watch.Start())
	expect(t, follower, "lease revoke "+lease, "revoked")
	for _, wanted := range []string{"PUT", "key", "value", "DELETE", "key"} {
		if !lines.Scan() || lines.Text() != wanted {
			t.Fatalf("the watch printed %q, not %q", lines.Text(), wanted)
		}
	}
	check(t, watch.Process.Kill())
	_ = watch.Wait() // It reports the kill.

	expect(t, follower, "endpoint health --cluster", `(?s)(is healthy.*){3}`)
	expect(t, follower, "endpoint status --cluster --write-out=table", `(?s)(3\.7\.\d+.*){3}`)
	hashes := expect(t, follower, "endpoint hashkv --cluster --rev=2", strings.Repeat(`http\S+, (\d+).*\n`, 3))
	if hashes[0] != hashes[1] || hashes[1] != hashes[2] {
		t.Errorf("the members' hashes differ: %v", hashes)
	}
	expect(t, follower, "defrag --cluster", `(?s)(Finished defragmenting.*){3}`)

	backup := filepath.Join(t.TempDir(), "backup")
	expect(t, follower, "snapshot save "+backup, "Snapshot saved")
	if output, err := exec.Command(program(t, "COMPAT_FLOTILLA"), "snapshot", "status", backup).CombinedOutput(); err != nil {
		t.Errorf("the backup is unreadable: %v\n%s", err, output)
	}

	id := expect(t, follower, "member list", `(\w+), started, \w+, \S+, `+regexp.QuoteMeta(follower.url)+", false")[0]
	everyone := &server{url: strings.Join([]string{servers[0].url, servers[1].url, servers[2].url}, ",")}
	expect(t, everyone, "move-leader "+id, "Leadership transferred")
	expect(t, follower, "endpoint status", id+`, .*, true, false, `)
	learner := expect(t, follower, "member add fourth --learner --peer-urls="+freeURL(), `Member +(\w+) added`)[0]
	expect(t, follower, "member update "+learner+" --peer-urls="+freeURL(), "updated")
	expect(t, follower, "member list", learner+", unstarted, , .*, true")
	expect(t, follower, "member remove "+learner, "removed")
}
