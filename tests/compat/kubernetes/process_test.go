package kubernetes

import (
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// patience bounds every wait. It is far above what any step needs, so that a loaded machine fails nothing.
const patience = 4 * time.Minute

// A loopback address of this run's own, with ports below the ephemeral range, can't collide with another program.
var (
	host      = fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(250), rand.IntN(250), 1+rand.IntN(250))
	portCount atomic.Int32
)

func nextPort() int { return 21000 + int(portCount.Add(1)) }

func nextURL(scheme string) string { return fmt.Sprintf("%s://%s:%d", scheme, host, nextPort()) }

// program is the path that the run script put in an environment variable.
func program(t *testing.T, variable string) string {
	path := os.Getenv(variable)
	require.NotEmpty(t, path, "%s is not set: start these tests with ./run", variable)
	return path
}

func runToEnd(t *testing.T, command ...string) {
	output, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput()
	require.NoError(t, err, "%v: %s", command, output)
}

func eventually(t *testing.T, what string, attempt func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := attempt(); err != nil; err = attempt() {
		require.True(t, time.Now().Before(deadline), "waiting for %s: %v", what, err)
		time.Sleep(50 * time.Millisecond)
	}
}

// process is a server that ends with its test, and shows the end of its log if the test failed.
type process struct {
	t       *testing.T
	command []string
	log     *os.File
	running *exec.Cmd
	exited  chan struct{}
}

func startProcess(t *testing.T, command ...string) *process {
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	p := &process{t: t, command: command, log: log}
	p.start()
	t.Cleanup(func() {
		p.stop(syscall.SIGKILL)
		if t.Failed() {
			t.Log(p.logTail())
		}
		require.NoError(t, log.Close())
	})
	return p
}

func (p *process) start() {
	running, exited := exec.Command(p.command[0], p.command[1:]...), make(chan struct{})
	running.Stdout, running.Stderr = p.log, p.log
	// A test binary that times out runs no cleanup.
	running.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(p.t, running.Start())
	p.running, p.exited = running, exited
	go func() {
		_ = running.Wait()
		close(exited)
	}()
}

func (p *process) stop(signal syscall.Signal) {
	_ = p.running.Process.Signal(signal) // It may have exited already.
	<-p.exited
}

func (p *process) logTail() string {
	text, _ := os.ReadFile(p.log.Name())
	return fmt.Sprintf("%v:\n%s", p.command, text[max(0, len(text)-4000):])
}

func (p *process) awaitPage(client *http.Client, url string) {
	eventually(p.t, url, func() error {
		select {
		case <-p.exited:
			p.t.Fatalf("%s exited: %v", p.command[0], p.running.ProcessState)
		default:
		}
		response, err := client.Get(url)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if body, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", response.Status, body)
		}
		return nil
	})
}

type member struct {
	*process
	name, dataDir, clientURL, peerURL, metricsURL string
}

type cluster []*member

func planCluster(t *testing.T, size int, scheme string) cluster {
	members := make(cluster, size)
	for i := range members {
		members[i] = &member{
			name:       fmt.Sprint("node", i),
			dataDir:    filepath.Join(t.TempDir(), "data"),
			clientURL:  nextURL(scheme),
			peerURL:    nextURL(scheme),
			metricsURL: nextURL("http"),
		}
	}
	return members
}

// foundingFlags are those that a first start and a restore share.
func (c cluster) foundingFlags(m *member) []string {
	var peers []string
	for _, peer := range c {
		peers = append(peers, peer.name+"="+peer.peerURL)
	}
	return []string{
		"--name=" + m.name,
		"--data-dir=" + m.dataDir,
		"--initial-advertise-peer-urls=" + m.peerURL,
		"--initial-cluster=" + strings.Join(peers, ","),
	}
}

func (c cluster) start(t *testing.T, command ...string) {
	for _, m := range c {
		m.process = startProcess(t, append(append(command[:len(command):len(command)], c.foundingFlags(m)...),
			"--listen-client-urls="+m.clientURL+","+nextURL(strings.Split(m.clientURL, ":")[0]),
			"--advertise-client-urls="+m.clientURL,
			"--listen-peer-urls="+m.peerURL,
			"--listen-metrics-urls="+m.metricsURL,
		)...)
	}
	c.awaitReady()
}

// awaitReady asks for the pages that kubeadm's probes ask for.
func (c cluster) awaitReady() {
	for _, m := range c {
		m.awaitPage(http.DefaultClient, m.metricsURL+"/livez")
		m.awaitPage(http.DefaultClient, m.metricsURL+"/readyz")
	}
}

func (c cluster) endpoints() []string {
	var urls []string
	for _, m := range c {
		urls = append(urls, m.clientURL)
	}
	return urls
}

func (c cluster) clientConfig(security *tls.Config) clientv3.Config {
	return clientv3.Config{Endpoints: c.endpoints(), TLS: security, Logger: zap.NewNop()}
}

func (c cluster) leader(t *testing.T, security *tls.Config) (leader *member) {
	client, err := clientv3.New(c.clientConfig(security))
	require.NoError(t, err)
	defer client.Close()
	eventually(t, "a leader", func() error {
		for _, leader = range c {
			if status, err := client.Status(t.Context(), leader.clientURL); err == nil && status.Leader == status.Header.MemberId {
				return nil
			}
		}
		return fmt.Errorf("no member of %v leads", c.endpoints())
	})
	return leader
}
