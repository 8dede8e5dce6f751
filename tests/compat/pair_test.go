package compat

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// A side is one of the two servers under comparison.
type side struct {
	*server
	connection *grpc.ClientConn
	// tokens holds each user's latest.
	tokens map[string]string
}

// A transport makes one call of one request, and merges the replies into reply.
type transport func(ctx context.Context, to *side, method protoreflect.MethodDescriptor, request, reply proto.Message) error

// A pair sends every request to etcd and to Flotilla, and fails the test when they answer differently.
type pair struct {
	t         *testing.T
	sides     [2]*side
	transport transport
	// user makes the calls, with no token if empty.
	user string
	// revision and compacted follow the store.
	revision, compacted int64
	history             []string
	outcomes            map[string]int
}

func newPair(t *testing.T, flotilla *server, via transport) *pair {
	p := &pair{t: t, transport: via, revision: 1, outcomes: map[string]int{}}
	p.connect(startEtcd(t), flotilla)
	return p
}

func (p *pair) connect(etcd, flotilla *server) {
	for index, s := range []*server{etcd, flotilla} {
		p.sides[index] = &side{server: s, connection: s.client(p.t).ActiveConnection(), tokens: map[string]string{}}
	}
}

func overGRPC(ctx context.Context, to *side, method protoreflect.MethodDescriptor, request, reply proto.Message) error {
	path := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
	anySize := grpc.MaxCallRecvMsgSize(math.MaxInt32)
	if !method.IsStreamingServer() {
		return to.connection.Invoke(ctx, path, request, reply, anySize)
	}
	stream, err := to.connection.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, path, anySize)
	if err != nil {
		return err
	}
	if err := stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	for {
		piece := reply.ProtoReflect().New().Interface()
		if err := stream.RecvMsg(piece); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		proto.Merge(reply, piece)
	}
}

func (p *pair) contextOf(ctx context.Context, s *side) context.Context {
	if token, ok := s.tokens[p.user]; ok {
		return metadata.AppendToOutgoingContext(ctx, "token", token)
	}
	return ctx
}

// call takes a method's name without its package if that is etcdserverpb. It returns nil if both sides refuse.
func (p *pair) call(name string, request proto.Message) proto.Message {
	p.t.Helper()
	if strings.Count(name, ".") == 1 {
		name = "etcdserverpb." + name
	}
	method := must(protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))).(protoreflect.MethodDescriptor)
	p.note("%s as %q: %s", name, p.user, text(request))
	ctx, cancel := context.WithTimeout(p.t.Context(), patience)
	defer cancel()
	var answers [2]string
	var reply proto.Message
	var err error
	for index, s := range p.sides {
		reply = must(protoregistry.GlobalTypes.FindMessageByName(method.Output().FullName())).New().Interface()
		if err = p.transport(p.contextOf(ctx, s), s, method, request, reply); err != nil {
			answers[index] = fmt.Sprintf("%s: %s", status.Code(err), status.Convert(err).Message())
			continue
		}
		if login, ok := reply.(*pb.AuthenticateResponse); ok && login.Token != "" {
			s.tokens[request.(*pb.AuthenticateRequest).Name], login.Token = login.Token, "some token"
		}
		normalize(request, reply)
		answers[index] = text(reply)
	}
	p.agree(answers)
	if err != nil {
		p.outcomes[status.Convert(err).Message()]++
		return nil
	}
	p.outcomes[string(method.Name())]++
	if headed, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		p.revision = max(p.revision, headed.GetHeader().GetRevision())
	}
	return reply
}

func (p *pair) note(format string, arguments ...any) {
	p.history = append(p.history, fmt.Sprintf("%.1500s", fmt.Sprintf(format, arguments...)))
}

func (p *pair) agree(answers [2]string) {
	p.t.Helper()
	if answers[0] != answers[1] {
		recent := strings.Join(p.history[max(0, len(p.history)-4):], "\n")
		p.t.Fatalf("step %d differs. The last steps:\n%s\netcd:     %.3000s\nFlotilla: %.3000s",
			len(p.history), recent, answers[0], answers[1])
	}
}

// reached fails unless each of these methods has succeeded, or each of these errors has come, at least once.
func (p *pair) reached(outcomes ...string) {
	p.t.Helper()
	for _, outcome := range outcomes {
		if p.outcomes[outcome] == 0 {
			p.t.Errorf("the run never reached %q", outcome)
		}
	}
}

func text(message proto.Message) string {
	return prototext.MarshalOptions{EmitUnknown: true}.Format(message)
}

// presence keeps only whether a number is positive.
func presence[T int64 | uint64 | uint32](numbers ...*T) {
	for _, number := range numbers {
		*number = min(*number, 1)
	}
}

// normalize removes all that may differ: ids that a server chooses, terms, sizes, hashes, remaining TTLs, and orders
// that etcd leaves to chance.
func normalize(request, reply proto.Message) {
	switch reply := reply.(type) {
	case *pb.RangeResponse:
		orderTies(request.(*pb.RangeRequest), reply)
	case *pb.TxnResponse:
		orderTiesInTxn(request.(*pb.TxnRequest), reply)
	}
	err := protorange.Range(reply.ProtoReflect(), func(path protopath.Values) error {
		if message, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok {
			blur(message.Interface())
		}
		return nil
	})
	if err != nil {
		panic(err)
	}
}

func blur(message proto.Message) {
	switch m := message.(type) {
	case *pb.ResponseHeader:
		presence(&m.ClusterId, &m.MemberId, &m.RaftTerm)
	case *pb.LeaseTimeToLiveResponse:
		presence(&m.TTL)
		slices.SortFunc(m.Keys, bytes.Compare)
	case *pb.LeaseLeasesResponse:
		slices.SortFunc(m.Leases, func(a, b *pb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
	case *pb.AuthRoleGetResponse:
		slices.SortFunc(m.Perm, func(a, b *authpb.Permission) int { return strings.Compare(text(a), text(b)) })
		m.Perm = slices.CompactFunc(m.Perm, func(a, b *authpb.Permission) bool { return proto.Equal(a, b) })
	case *pb.HashResponse:
		presence(&m.Hash)
	case *pb.HashKVResponse:
		presence(&m.Hash)
	case *pb.StatusResponse:
		presence(&m.Leader, &m.RaftIndex, &m.RaftTerm, &m.RaftAppliedIndex)
		presence(&m.DbSize, &m.DbSizeInUse, &m.DbSizeQuota)
		m.Version = m.Version[:strings.LastIndex(m.Version, ".")]
	case *pb.Member:
		presence(&m.ID)
		m.PeerURLs, m.ClientURLs = make([]string, len(m.PeerURLs)), make([]string, len(m.ClientURLs))
	}
}

func orderTiesInTxn(request *pb.TxnRequest, reply *pb.TxnResponse) {
	ops := request.Failure
	if reply.Succeeded {
		ops = request.Success
	}
	for index, step := range reply.Responses[:min(len(ops), len(reply.Responses))] {
		if read := step.GetResponseRange(); read != nil {
			orderTies(ops[index].GetRequestRange(), read)
		} else if nested := step.GetResponseTxn(); nested != nil {
			orderTiesInTxn(ops[index].GetRequestTxn(), nested)
		}
	}
}

// orderTies puts each run of tied keys in key order. Of a run that the limit may have cut, it keeps only the rank.
func orderTies(request *pb.RangeRequest, reply *pb.RangeResponse) {
	rank := func(kv *mvccpb.KeyValue) string {
		return fmt.Sprint([]any{kv.Key, kv.Version, kv.CreateRevision, kv.ModRevision, kv.Value}[request.SortTarget])
	}
	for rest := reply.Kvs; len(rest) > 0 && request.SortTarget != pb.RangeRequest_KEY; {
		tied, length := rank(rest[0]), 1
		for length < len(rest) && rank(rest[length]) == tied {
			length++
		}
		slices.SortFunc(rest[:length], func(a, b *mvccpb.KeyValue) int { return bytes.Compare(a.Key, b.Key) })
		if length == len(rest) && reply.More {
			for index := range rest {
				rest[index] = &mvccpb.KeyValue{Value: []byte(tied)}
			}
		}
		rest = rest[length:]
	}
}
