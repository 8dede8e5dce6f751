// Package compat holds Flotilla to etcd's behaviour, with etcd's own clients. Start it with the script named run.
package compat

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// patience bounds every wait. It is reached only when a test fails.
const patience = 5 * time.Minute

type server struct {
	url     string
	process *exec.Cmd
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func program(t *testing.T, variable string) string {
	t.Helper()
	path := os.Getenv(variable)
	if path == "" {
		t.Fatalf("%s must name a program; tests/compat/run sets it", variable)
	}
	return path
}

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// freeURL is on a loopback address of its own, where nothing else will take the port.
func freeURL() string {
	listener := must(net.Listen("tcp", fmt.Sprintf("127.%d.%d.%d:0", 1+rand.N(250), rand.N(250), 1+rand.N(250))))
	defer listener.Close()
	return "http://" + listener.Addr().String()
}

// alsoListen, as the last flag, adds a URL to the plain one that every server has.
const alsoListen = "--listen-client-urls="

// start runs a cluster of either program, since they take the same flags.
func start(t *testing.T, size int, command ...string) []*server {
	t.Helper()
	return startPrepared(t, size, func([]string) {}, command...)
}

// startPrepared first gives prepare the flags that say who each member is, which a restore takes too.
func startPrepared(t *testing.T, size int, prepare func(member []string), command ...string) []*server {
	t.Helper()
	directory := t.TempDir()
	var peerURLs, members []string
	for index := range size {
		peerURLs = append(peerURLs, freeURL())
		members = append(members, fmt.Sprintf("node%d=%s", index, peerURLs[index]))
	}
	var servers []*server
	for index, peerURL := range peerURLs {
		name, url := fmt.Sprintf("node%d", index), freeURL()
		arguments := slices.Clone(command[1:])
		if last := &arguments[len(arguments)-1]; strings.HasPrefix(*last, alsoListen) {
			*last += "," + url
		} else {
			arguments = append(arguments, alsoListen+url)
		}
		member := []string{
			"--name=" + name, "--data-dir=" + filepath.Join(directory, name),
			"--initial-advertise-peer-urls=" + peerURL, "--initial-cluster=" + strings.Join(members, ","),
		}
		prepare(member)
		process := exec.Command(command[0], slices.Concat(arguments, member, []string{
			"--advertise-client-urls=" + url, "--listen-peer-urls=" + peerURL, "--bcrypt-cost=4",
		})...)
		log := must(os.Create(filepath.Join(directory, name+".log")))
		process.Stdout, process.Stderr = log, log
		process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		check(t, process.Start())
		started := &server{url: url, process: process}
		t.Cleanup(func() {
			started.kill()
			log.Close()
			if text := must(os.ReadFile(log.Name())); t.Failed() {
				t.Logf("the end of the log of %s %s:\n%s", filepath.Base(command[0]), name, text[max(0, len(text)-2000):])
			}
		})
		servers = append(servers, started)
	}
	for _, started := range servers {
		eventually(t, started.url+" is ready", func() bool { return started.answers("/readyz") })
	}
	return servers
}

// An election would fail the writes under way, so a busy machine must not cause one.
const steadyElections = "--election-timeout=5000"

func startFlotillaCluster(t *testing.T, size int, flags ...string) []*server {
	return start(t, size, append([]string{program(t, "COMPAT_FLOTILLA"), "serve", "--shards=4"}, flags...)...)
}

func startFlotilla(t *testing.T) *server {
	return startFlotillaCluster(t, 1, steadyElections)[0]
}

func startEtcd(t *testing.T) *server {
	return start(t, 1, program(t, "COMPAT_ETCD"), "--log-level=error", "--unsafe-no-fsync")[0]
}

func (s *server) kill() {
	// Both fail only if the process has been killed already.
	_ = s.process.Process.Kill()
	_ = s.process.Wait()
}

func (s *server) answers(page string) bool {
	response, err := (&http.Client{Timeout: patience}).Get(s.url + page)
	if err != nil {
		return false
	}
	response.Body.Close()
	return response.StatusCode == http.StatusOK
}

func (s *server) client(t *testing.T) *clientv3.Client {
	client := must(clientv3.New(clientv3.Config{
		Endpoints: []string{s.url}, DialTimeout: patience, Logger: zap.NewNop(),
		// One attempt, so that every error is seen.
		MaxUnaryRetries: 1,
	}))
	t.Cleanup(func() { client.Close() })
	return client
}

func (s *server) leads(t *testing.T) bool {
	status := must(s.client(t).Status(patiently(t), s.url))
	return status.Leader == status.Header.MemberId
}

func aFollower(t *testing.T, servers []*server) *server {
	return servers[slices.IndexFunc(servers, func(s *server) bool { return !s.leads(t) })]
}

func thePrimary(t *testing.T, servers []*server) *server {
	return servers[slices.IndexFunc(servers, func(s *server) bool { return s.leads(t) })]
}
