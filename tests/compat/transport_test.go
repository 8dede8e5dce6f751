package compat

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

// A rawClient speaks HTTP/2 frame by frame, to do what no gRPC library would.
type rawClient struct {
	t *testing.T
	*http2.Framer
	stream uint32
}

func dialRaw(t *testing.T, s *server, settings ...http2.Setting) *rawClient {
	connection := must(net.Dial("tcp", strings.TrimPrefix(s.url, "http://")))
	t.Cleanup(func() { connection.Close() })
	check(t, connection.SetDeadline(time.Now().Add(patience)))
	must(io.WriteString(connection, http2.ClientPreface))
	client := &rawClient{t: t, Framer: http2.NewFramer(connection, connection)}
	client.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	check(t, client.WriteSettings(settings...))
	return client
}

func (c *rawClient) send(path string, data []byte, ends bool, headers ...string) {
	c.stream += 1 + c.stream%2
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	fields := append([]string{":method", "POST", ":scheme", "http", ":authority", "localhost", ":path", path, "content-type", "application/grpc"}, headers...)
	for index := 0; index < len(fields); index += 2 {
		check(c.t, encoder.WriteField(hpack.HeaderField{Name: fields[index], Value: fields[index+1], Sensitive: true}))
	}
	check(c.t, c.WriteHeaders(http2.HeadersFrameParam{StreamID: c.stream, BlockFragment: block.Bytes(), EndHeaders: true}))
	check(c.t, c.WriteData(c.stream, ends, data))
}

// expect reads until the last call sent has ended.
func (c *rawClient) expect(code codes.Code) {
	c.t.Helper()
	for {
		if headers, ok := must(c.ReadFrame()).(*http2.MetaHeadersFrame); ok && headers.StreamID == c.stream && headers.StreamEnded() {
			for _, field := range headers.Fields {
				if field.Name == "grpc-status" && field.Value == fmt.Sprint(int(code)) {
					return
				}
			}
			c.t.Fatalf("wanted %v, got %v", code, headers.Fields)
		}
	}
}

func framed(message proto.Message) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(proto.Size(message))), must(proto.Marshal(message))...)
}

const rangePath = "/etcdserverpb.KV/Range"

func TestABadCallFailsAloneAndItsConnectionLivesOn(t *testing.T) {
	t.Parallel()
	c, read := dialRaw(t, startFlotilla(t)), framed(&pb.RangeRequest{Key: []byte("key")})
	for data, code := range map[string]codes.Code{
		"":                         codes.Internal,
		"\x00\x00\x00\x00\x01\xff": codes.Internal,
		"\x00\x00\x00\x00\x09\x0a": codes.InvalidArgument,
		"\x00\xff\xff\xff\xff":     codes.ResourceExhausted,
		"\x01\x00\x00\x00\x00":     codes.Unimplemented,
	} {
		c.send(rangePath, []byte(data), true)
		c.expect(code)
	}
	c.send("/etcdserverpb.KV/Nothing", read, true)
	c.expect(codes.Unimplemented)
	c.send(rangePath, read, true, "grpc-timeout", "soon")
	c.expect(codes.InvalidArgument)
	c.send("/etcdserverpb.Watch/Watch", nil, true, "grpc-timeout", "20m")
	c.expect(codes.DeadlineExceeded)

	c.send(rangePath, read[:1], false)
	for index := 1; index < len(read); index++ {
		check(t, c.WriteData(c.stream, index == len(read)-1, read[index:index+1]))
	}
	c.expect(codes.OK)
	check(t, c.WritePing(false, [8]byte{7}))
	for answered := false; !answered; {
		ping, ok := must(c.ReadFrame()).(*http2.PingFrame)
		answered = ok && ping.IsAck() && ping.Data[0] == 7
	}
}

func TestTheAuthorityOfOlderGoClientsIsIgnored(t *testing.T) {
	t.Parallel()
	ctx, node := patiently(t), startFlotilla(t)
	for _, authority := range []string{node.url, "https://host:2379", "#initially=[" + strings.Repeat(node.url+";", 9) + "]"} {
		connection := must(grpc.NewClient(strings.TrimPrefix(node.url, "http://"),
			grpc.WithAuthority(authority), grpc.WithTransportCredentials(insecure.NewCredentials())))
		// Each call's number enters the header table, which in time makes the client spell the authority again.
		for call := range 200 {
			must(pb.NewMaintenanceClient(connection).Status(metadata.AppendToOutgoingContext(ctx, "call", fmt.Sprint(call)), &pb.StatusRequest{}))
		}
		check(t, connection.Close())
	}
}

func TestClientsThatStallAreDroppedAndHarmNoOther(t *testing.T) {
	t.Parallel()
	ctx, node := patiently(t), startFlotilla(t)
	client := node.client(t)
	must(client.Put(ctx, "key", strings.Repeat("v", 1<<20)))
	read := framed(&pb.RangeRequest{Key: []byte("key"), Serializable: true})

	// Each asks for 2 GiB of replies that report a write, and so can't be refused. One sends its requests in pieces.
	get := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte("key")}}}
	greedy := framed(&pb.TxnRequest{Success: append(slices.Repeat([]*pb.RequestOp{get}, 8), putOp(&pb.PutRequest{Key: []byte("other")}))})
	var deafClients []*rawClient
	for _, cut := range []int{len(greedy), 1} {
		deaf := dialRaw(t, node, http2.Setting{ID: http2.SettingInitialWindowSize, Val: 0})
		for range 256 {
			deaf.send("/etcdserverpb.KV/Txn", greedy[:cut], false)
			check(t, deaf.WriteData(deaf.stream, true, greedy[cut:]))
		}
		deafClients = append(deafClients, deaf)
	}
	halfCall := dialRaw(t, node)
	halfCall.send(rangePath, read[:7], false)
	halfHead := must(net.Dial("tcp", strings.TrimPrefix(node.url, "http://")))
	defer halfHead.Close()
	check(t, halfHead.SetDeadline(time.Now().Add(patience)))
	must(io.WriteString(halfHead, "GET /health HTTP/1.1\r\nHo"))

	for range 20 {
		must(client.Get(ctx, "key"))
	}
	halfCall.expect(codes.DeadlineExceeded)
	must(io.ReadAll(halfHead))
	for _, deaf := range deafClients {
		for err := error(nil); err == nil; {
			if _, err = deaf.ReadFrame(); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatal("a client that reads no reply was not dropped")
			}
		}
	}
	memory := must(os.ReadFile(fmt.Sprintf("/proc/%d/status", node.process.Process.Pid)))
	if peakKiB := must(strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(memory)[1]))); peakKiB > 400<<10 {
		t.Errorf("the server took %d MiB", peakKiB>>10)
	}
}

func TestOneConnectionCarriesManyLargeCallsAtOnce(t *testing.T) {
	t.Parallel()
	ctx, client := patiently(t), startFlotilla(t).client(t)
	var calls sync.WaitGroup
	for index := range 48 {
		calls.Go(func() {
			key := fmt.Sprint(index)
			value := strings.Repeat(key, 200<<10)
			must(client.Put(ctx, key, value))
			if string(must(client.Get(ctx, key)).Kvs[0].Value) != value {
				t.Errorf("key %s came back changed", key)
			}
		})
	}
	calls.Wait()
}

func TestABurstOfRenewalsIsAnsweredInOrder(t *testing.T) {
	t.Parallel()
	const count = 30_000
	ctx, client := patiently(t), startFlotilla(t).client(t)
	stream := must(pb.NewLeaseClient(client.ActiveConnection()).LeaseKeepAlive(ctx))
	sent := inBackground(func() error {
		for id := range int64(count) {
			if err := stream.Send(&pb.LeaseKeepAliveRequest{ID: 1 + id}); err != nil {
				return err
			}
		}
		return stream.CloseSend()
	})
	for id := range int64(count) {
		if renewal := must(stream.Recv()); renewal.ID != 1+id {
			t.Fatalf("answer %d is about lease %d", 1+id, renewal.ID)
		}
	}
	check(t, <-sent)
	if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
		t.Fatalf("the stream ended with %v", err)
	}
}

func TestAWatcherThatPausesMissesNothing(t *testing.T) {
	t.Parallel()
	const count = 300
	ctx, client := patiently(t), startFlotilla(t).client(t)
	stream := must(pb.NewWatchClient(client.ActiveConnection()).Watch(ctx))
	check(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("key")}}}))
	check(t, stream.CloseSend())
	next := must(stream.Recv()).Header.Revision + 1
	for range count {
		must(client.Put(ctx, "key", strings.Repeat("v", 100<<10)))
	}
	for end := next + count; next < end; {
		for _, event := range must(stream.Recv()).Events {
			if event.Kv.ModRevision != next {
				t.Fatalf("wanted revision %d, got %d", next, event.Kv.ModRevision)
			}
			next++
		}
	}
}

func TestAMemberWithoutAQuorumEndsTheCallsThatNeedALeader(t *testing.T) {
	t.Parallel()
	ctx, servers := patiently(t), startFlotillaCluster(t, 3, "--election-timeout=2000")
	client, raw := servers[0].client(t), dialRaw(t, servers[0])
	watch := client.Watch(clientv3.WithRequireLeader(ctx), "key", clientv3.WithCreatedNotify())
	<-watch
	servers[1].kill()
	servers[2].kill()
	if ended := <-watch; !errors.Is(ended.Err(), rpctypes.ErrNoLeader) {
		t.Fatalf("the watch ended with %v", ended.Err())
	}
	read := framed(&pb.RangeRequest{Key: []byte("key")})
	raw.send(rangePath, read, true, "hasleader", "true")
	raw.expect(codes.Unavailable)
	raw.send(rangePath, read, true, "grpc-timeout", "50m")
	raw.expect(codes.DeadlineExceeded)
	must(client.Get(ctx, "key", clientv3.WithSerializable()))
	if status := must(client.Status(ctx, servers[0].url)); status.Leader != 0 || len(status.Errors) != 1 {
		t.Errorf("the status is %v", status)
	}
	if !servers[0].answers("/livez") || servers[0].answers("/health") {
		t.Error("the member should be alive and unhealthy")
	}
}
