package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	nodeCount  = 3
	shardCount = 4
)

type node struct {
	clientAddress string
	arguments     []string
	logPath       string
	client        *clientv3.Client
	process       *process // nil while the node is down.
}

type process struct {
	*os.Process
	doomed atomic.Bool
	ended  chan struct{}
}

// A cluster is three real servers. One goroutine at a time starts and stops them.
type cluster struct {
	binary  string
	nodes   [nodeCount]*node
	network *network
	// fail is told when a node ends by itself.
	fail func(error)
}

// newCluster starts the proxies, which last as long as the program, and no node.
func newCluster(binary, directory string, fail func(error)) (*cluster, error) {
	// On an address of our own, no client's port can take a node's while that is down.
	host := fmt.Sprintf("127.%d.%d.%d", 64+rand.IntN(190), 1+rand.IntN(250), 1+rand.IntN(250))
	var ports [nodeCount]struct{ client, peer, proxy net.Listener }
	var founders []string
	for number := range ports {
		for _, listener := range []*net.Listener{&ports[number].client, &ports[number].peer, &ports[number].proxy} {
			var err error
			if *listener, err = net.Listen("tcp4", host+":0"); err != nil {
				return nil, err
			}
		}
		founders = append(founders, fmt.Sprintf("node%d=http://%s", number, ports[number].proxy.Addr()))
	}
	c := &cluster{binary: binary, network: newNetwork(), fail: fail}
	for number, port := range ports {
		name, address := fmt.Sprintf("node%d", number), port.client.Addr().String()
		closed := errors.Join(port.client.Close(), port.peer.Close())
		client, err := dialGRPC(address)
		if err = errors.Join(closed, err); err != nil {
			return nil, err
		}
		arguments := []string{
			"serve", "--name=" + name, "--data-dir=" + filepath.Join(directory, name), fmt.Sprint("--shards=", shardCount),
			"--listen-client-urls=http://" + address, "--advertise-client-urls=http://" + address,
			"--listen-peer-urls=http://" + port.peer.Addr().String(),
			"--initial-advertise-peer-urls=http://" + port.proxy.Addr().String(),
			"--initial-cluster=" + strings.Join(founders, ","),
		}
		c.nodes[number] = &node{address, arguments, filepath.Join(directory, name+".log"), client, nil}
		go c.network.serve(port.proxy, number, port.peer.Addr().String())
	}
	return c, nil
}

func (c *cluster) start(number int) error {
	node := c.nodes[number]
	log, err := os.OpenFile(node.logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	command := exec.Command(c.binary, node.arguments...)
	// The environment is not passed on, since ETCD_ variables would configure the node.
	command.Env = []string{"RUST_BACKTRACE=1"}
	command.Stdout, command.Stderr = log, log
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if err := command.Start(); err != nil {
		return err
	}
	started := &process{Process: command.Process, ended: make(chan struct{})}
	node.process = started
	c.network.place(number, started.Pid)
	go func() {
		defer close(started.ended)
		if err := command.Wait(); !started.doomed.Load() {
			c.fail(fmt.Errorf("node %d ended by itself (%v); see %s", number, err, node.logPath))
		}
	}()
	return nil
}

// signal does nothing to a node that is down. Process.Signal fails only for one that has ended, which fail is told.
func (c *cluster) signal(number int, signal syscall.Signal) {
	if process := c.nodes[number].process; process != nil {
		_ = process.Signal(signal)
	}
}

func (c *cluster) endpoints() (addresses []string) {
	for _, node := range c.nodes {
		addresses = append(addresses, node.clientAddress)
	}
	return addresses
}

func (c *cluster) kill(numbers ...int) { c.end(syscall.SIGKILL, numbers...) }

// end strikes all the nodes before it waits for any.
func (c *cluster) end(signal syscall.Signal, numbers ...int) {
	var dying []*process
	for _, number := range numbers {
		if node := c.nodes[number]; node.process != nil {
			node.process.doomed.Store(true)
			c.signal(number, signal)
			dying, node.process = append(dying, node.process), nil
		}
	}
	for _, process := range dying {
		<-process.ended
	}
}

// heal ends every fault.
func (c *cluster) heal() error {
	c.network.mend()
	for number, node := range c.nodes {
		if node.process != nil {
			c.signal(number, syscall.SIGCONT)
		} else if err := c.start(number); err != nil {
			return err
		}
	}
	return nil
}

// primary gives the node that claims to lead the highest term, and that term; or node 0 and term 0.
func (c *cluster) primary(ctx context.Context) (primary int, term uint64) {
	for number, node := range c.nodes {
		ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		status, err := node.client.Status(ctx, node.clientAddress)
		cancel()
		if err == nil && status.Leader == status.Header.MemberId && status.RaftTerm > term {
			primary, term = number, status.RaftTerm
		}
	}
	return primary, term
}
