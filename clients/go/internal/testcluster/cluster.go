// Package testcluster runs real servers for tests. FLOTILLA names their binary.
package testcluster

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Patience bounds every wait. It is far above what any step needs, so that a loaded machine fails nothing.
const Patience = 2 * time.Minute

// A Cluster ends with its test.
type Cluster struct {
	Endpoints []string
	// Directory holds each member's data directory, which is named by its number.
	Directory string
	// Founding has each member's flags that a restore needs too.
	Founding [][]string

	t         *testing.T
	flags     []string
	processes []*exec.Cmd
}

// Start starts a cluster, and does not wait for it.
func Start(t *testing.T, scheme string, size int, flags ...string) *Cluster {
	// On a loopback address of its own, ports below the ephemeral range are free.
	host := fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(250), rand.IntN(250), 1+rand.IntN(250))
	c := &Cluster{Directory: t.TempDir(), t: t, flags: flags, processes: make([]*exec.Cmd, size)}
	var peers, founders []string
	for member := range size {
		c.Endpoints = append(c.Endpoints, fmt.Sprintf("%s://%s:%d", scheme, host, 22000+member))
		peers = append(peers, fmt.Sprintf("http://%s:%d", host, 23000+member))
		founders = append(founders, fmt.Sprintf("%d=%s", member, peers[member]))
	}
	for member, peer := range peers {
		c.Founding = append(c.Founding, []string{
			fmt.Sprint("--name=", member), "--data-dir=" + filepath.Join(c.Directory, fmt.Sprint(member)), "--shards=2",
			"--initial-cluster=" + strings.Join(founders, ","), "--initial-advertise-peer-urls=" + peer,
		})
		c.Restart(member)
		t.Cleanup(func() { c.Kill(member) })
	}
	return c
}

func (c *Cluster) command(arguments ...string) *exec.Cmd {
	binary := os.Getenv("FLOTILLA")
	if binary == "" {
		c.t.Fatal("FLOTILLA must name the server's binary")
	}
	command := exec.Command(binary, arguments...)
	// The environment is not passed on, since ETCD_ variables would configure the node.
	command.Env = []string{}
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return command
}

// Restart starts a member that is down.
func (c *Cluster) Restart(member int) {
	founding, endpoint := c.Founding[member], c.Endpoints[member]
	_, peer, _ := strings.Cut(founding[len(founding)-1], "=")
	command := c.command("serve", "--log-level=error", "--listen-peer-urls="+peer,
		"--listen-client-urls="+endpoint, "--advertise-client-urls="+endpoint)
	command.Args = append(append(command.Args, founding...), c.flags...)
	command.Stderr = os.Stderr
	if err := command.Start(); err != nil {
		c.t.Fatal(err)
	}
	c.processes[member] = command
}

// Signal signals a member that is up.
func (c *Cluster) Signal(member int, signal syscall.Signal) {
	if err := c.processes[member].Process.Signal(signal); err != nil {
		c.t.Fatal(err)
	}
}

// Kill does nothing to a member that is down.
func (c *Cluster) Kill(member int) {
	if command := c.processes[member]; command != nil {
		c.Signal(member, syscall.SIGKILL)
		_ = command.Wait() // It reports the signal.
		c.processes[member] = nil
	}
}

// Run runs the command line against the cluster.
func (c *Cluster) Run(arguments ...string) {
	c.t.Helper()
	command := c.command(arguments...)
	command.Env = []string{"ETCDCTL_ENDPOINTS=" + strings.Join(c.Endpoints, ","), "ETCDCTL_COMMAND_TIMEOUT=" + Patience.String()}
	if output, err := command.CombinedOutput(); err != nil {
		c.t.Fatalf("%v: %v: %s", arguments, err, output)
	}
}

// Eventually waits for a condition.
func Eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for", what)
		}
	}
}

// Must gives the value of a call that must not fail.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
