package compat

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

func succeed(t *testing.T, variable string, arguments ...string) {
	t.Helper()
	if output, err := exec.Command(program(t, variable), arguments...).CombinedOutput(); err != nil {
		t.Fatalf("%s %v: %v\n%s", variable, arguments, err, output)
	}
}

// changeSides replaces each side with the other program, started from that side's snapshot.
func (p *pair) changeSides() {
	t, directory := p.t, p.t.TempDir()
	ofEtcd, ofFlotilla := filepath.Join(directory, "etcd.db"), filepath.Join(directory, "flotilla.db")
	for index, file := range []string{ofEtcd, ofFlotilla} {
		succeed(t, "COMPAT_ETCDCTL_3_7", "--endpoints", p.sides[index].url, "snapshot", "save", file)
		p.sides[index].kill()
	}
	// This checks every page of the database.
	succeed(t, "COMPAT_ETCDUTL", "snapshot", "status", ofFlotilla)

	restorer := func(variable string, arguments ...string) func([]string) {
		return func(member []string) {
			succeed(t, variable, append(append([]string{"snapshot", "restore"}, arguments...), member...)...)
		}
	}
	p.connect(
		startPrepared(t, 1, restorer("COMPAT_ETCDUTL", ofFlotilla), program(t, "COMPAT_ETCD"), "--log-level=error")[0],
		startPrepared(t, 1, restorer("COMPAT_FLOTILLA", ofEtcd, "--shards=3", "--keep-revisions"),
			program(t, "COMPAT_FLOTILLA"), "serve", steadyElections)[0],
	)
}

func TestTheMoveFromEtcdAndBackKeepsEverything(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64) {
		g := newGenerator(newPair(t, startFlotilla(t), overGRPC), seed)
		runRandomOperations(g, 1500)
		// Values of one page and of several, and enough of them for a tree of three levels.
		for index := range 300 {
			g.call("KV.Put", &pb.PutRequest{Key: []byte("large"), Value: []byte(strings.Repeat("x", 3000+20*index))})
		}
		g.call("KV.DeleteRange", &pb.DeleteRangeRequest{Key: []byte("large")})
		everything := func(revision int64) string {
			request := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Revision: revision}
			return text(g.call("KV.Range", request))
		}
		oldest, before := everything(g.compacted), everything(0)

		g.changeSides()
		if everything(g.compacted) != oldest || everything(0) != before {
			t.Fatal("the two sides agree with each other, but not with what they held before")
		}
		for revision := g.compacted - 1; revision <= g.revision; revision++ {
			everything(revision)
		}
		runRandomOperations(g, 1500)
	})
}
