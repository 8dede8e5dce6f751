package main

import (
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/prometheus/procfs"
)

type linkState int

const (
	linkUp linkState = iota
	// linkSilent holds bytes back, as a dead switch does. They arrive late if the link is mended first.
	linkSilent
	// linkReset closes every connection.
	linkReset
)

// A network is the proxies that all traffic between nodes passes through: one before each node's peer port.
type network struct {
	changed *sync.Cond
	links   [nodeCount][nodeCount]linkState // By sender, then receiver.
	pids    [nodeCount]int
}

func newNetwork() *network { return &network{changed: sync.NewCond(new(sync.Mutex))} }

func (n *network) change(edit func()) {
	n.changed.L.Lock()
	defer n.changed.L.Unlock()
	edit()
	n.changed.Broadcast()
}

func (n *network) set(from, to int, state linkState) { n.change(func() { n.links[from][to] = state }) }

func (n *network) mend() { n.change(func() { n.links = [nodeCount][nodeCount]linkState{} }) }

func (n *network) place(node, pid int) { n.change(func() { n.pids[node] = pid }) }

// await returns once the condition holds.
func (n *network) await(condition func() bool) {
	n.changed.L.Lock()
	defer n.changed.L.Unlock()
	for !condition() {
		n.changed.Wait()
	}
}

// serve forwards the listener's connections to a node, until the listener is closed.
func (n *network) serve(listener net.Listener, to int, address string) {
	for {
		near, err := listener.Accept()
		if err != nil {
			return
		}
		go n.relay(near, to, address)
	}
}

func (n *network) relay(near net.Conn, to int, address string) {
	defer near.Close()
	from := n.dialerOf(near)
	if from < 0 {
		return
	}
	far, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer far.Close()
	ended := false
	pump := func(source, sink net.Conn, from, to int) {
		defer n.change(func() { ended = true })
		buffer := make([]byte, 64<<10)
		for {
			count, err := source.Read(buffer)
			// A silent link hides a close too.
			state := linkUp
			n.await(func() bool { state = n.links[from][to]; return state != linkSilent || ended })
			if state != linkUp || err != nil {
				return
			}
			if _, err := sink.Write(buffer[:count]); err != nil {
				return
			}
		}
	}
	go pump(near, far, from, to)
	go pump(far, near, to, from)
	n.await(func() bool { return ended || n.links[from][to] == linkReset || n.links[to][from] == linkReset })
}

// dialerOf finds the node that holds a connection's other end, or gives -1. A member has one peer URL for all its
// peers, so only the kernel can tell who called.
func (n *network) dialerOf(connection net.Conn) int {
	var pids [nodeCount]int
	n.await(func() bool { pids = n.pids; return true })
	system, err := procfs.NewDefaultFS()
	if err != nil {
		return -1
	}
	sockets, _ := system.NetTCP()
	caller, called := connection.RemoteAddr().(*net.TCPAddr), connection.LocalAddr().(*net.TCPAddr)
	for _, socket := range sockets {
		if socket.LocalPort == uint64(caller.Port) && socket.RemPort == uint64(called.Port) && socket.RemAddr.Equal(called.IP) {
			return slices.IndexFunc(pids[:], func(pid int) bool {
				process, err := system.Proc(pid)
				if err != nil {
					return false
				}
				files, _ := process.FileDescriptorTargets()
				return slices.Contains(files, fmt.Sprintf("socket:[%d]", socket.Inode))
			})
		}
	}
	return -1
}
