package compat

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

func fetch(client *http.Client, request *http.Request) (int, []byte) {
	response := must(client.Do(request))
	defer response.Body.Close()
	return response.StatusCode, must(io.ReadAll(response.Body))
}

func parsed(text []byte) (value any) {
	if err := json.Unmarshal(text, &value); err != nil {
		panic(fmt.Sprintf("%v in %q", err, text))
	}
	return value
}

// overGateway spells requests in each way that clients do, and insists on the one spelling of replies.
func overGateway(ctx context.Context, to *side, method protoreflect.MethodDescriptor, request, reply proto.Message) error {
	path := proto.GetExtension(method.Options(), annotations.E_Http).(*annotations.HttpRule).GetPost()
	style := proto.Size(request)
	body := must(protojson.MarshalOptions{UseProtoNames: style&1 == 0, UseEnumNumbers: style&2 == 0}.Marshal(request))
	post := must(http.NewRequestWithContext(ctx, http.MethodPost, to.url+path, bytes.NewReader(body)))
	if outgoing, ok := metadata.FromOutgoingContext(ctx); ok {
		post.Header.Set("Authorization", outgoing.Get("token")[0])
	}
	httpStatus, text := fetch(http.DefaultClient, post)
	if method.IsStreamingServer() {
		var line struct{ Result, Error json.RawMessage }
		if err := json.Unmarshal(text, &line); err != nil {
			return err
		}
		text = append(line.Result, line.Error...)
	}
	if httpStatus != http.StatusOK {
		failure := parsed(text).(map[string]any)
		return status.Errorf(codes.Code(failure["code"].(float64)), "HTTP %d %s", httpStatus, must(json.Marshal(failure)))
	}
	if err := protojson.Unmarshal(text, reply); err != nil {
		return err
	}
	if canonical := must(protojson.MarshalOptions{UseProtoNames: true}.Marshal(reply)); !reflect.DeepEqual(parsed(text), parsed(canonical)) {
		return fmt.Errorf("%s answers %s, which should be spelled %s", to.url, text, canonical)
	}
	return nil
}

func TestRandomOperationsOnTheGatewayAnswerAsEtcdDoes(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64) {
		g := newGenerator(newPair(t, startFlotilla(t), overGateway), seed+1000)
		for step := range 1500 {
			switch {
			case step == 1000:
				g.enableAuth()
				g.user = "root"
			case step > 1000 && g.oneIn(2):
				g.authStep()
			case g.oneIn(40):
				g.operatorStep()
			default:
				g.dataStep()
			}
		}
		g.reached("Put", "Range", "Txn", "LeaseKeepAlive", "Status", "MemberList", "Authenticate", "RoleGet")
	})
}

var chosenByServer = regexp.MustCompile(`"(cluster_id|member_id|raft_term)":\s*"\d+"`)

func canonicalJSON(text []byte) string {
	return string(must(json.Marshal(parsed(chosenByServer.ReplaceAll(text, []byte(`"$1":"1"`))))))
}

func TestHandwrittenGatewayRequestsAnswerAsEtcdDoes(t *testing.T) {
	t.Parallel()
	p := newPair(t, startFlotilla(t), overGateway)
	for _, request := range []string{
		`POST /v3/kv/put {"key": "+/8=", "value": "dg=="}`,
		`POST /v3/kv/put {"key": "-_8", "value": "dg", "prevKv": true, "unknown": {"a": ["}"]}}`,
		`POST /v3beta/kv/range {"key": "+/8", "limit": 1, "revision": "2", "sort_order": "DESCEND", "sort_target": 2}`,
		`POST /v3/kv/range {"key": "+/8", "range_end": null} {"key": "YQ=="}`,
		`POST /v3/kv/range `,
		`POST /v3/kv/lease/leases `,
		`POST /v3/lease/grant {"ID": 7, "TTL": 3600}`,
		`POST /v3/kv/lease/revoke {"ID": "7"}`,
		`POST /v3/kv/lease/timetolive {"ID": "7"}`,
		`POST /v3/kv/txn {"compare": [{"key": "YQ==", "target": "CREATE", "create_revision": "0"}]}`,
		`POST /v3/kv/nothing {}`,
		`GET /v3/kv/range `,
		// Each parser has its own words for these.
		`POST /v3/kv/range {"key": "!"}`,
		`POST /v3/kv/range {"key": "YQ==", "limit": "many"}`,
		`POST /v3/kv/range {"key": `,
		`POST /v3/kv/range []`,
	} {
		p.note("%s", request)
		parts := strings.SplitN(request, " ", 3)
		var answers [2]string
		for index, s := range p.sides {
			httpStatus, text := fetch(http.DefaultClient, must(http.NewRequest(parts[0], s.url+parts[1], strings.NewReader(parts[2]))))
			if httpStatus == http.StatusBadRequest && !bytes.Contains(text, []byte("etcdserver")) {
				text = must(json.Marshal(parsed(text).(map[string]any)["code"]))
			}
			answers[index] = fmt.Sprint(httpStatus, canonicalJSON(text))
		}
		p.agree(answers)
	}
}

// chunksOf posts to a streaming method, and returns a function that reads the next chunk as it was sent.
func chunksOf(t *testing.T, s *server, path, body string) func() string {
	connection := must(net.Dial("tcp", strings.TrimPrefix(s.url, "http://")))
	t.Cleanup(func() { connection.Close() })
	check(t, connection.SetDeadline(time.Now().Add(patience)))
	must(fmt.Fprintf(connection, "POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", path, len(body), body))
	reader := bufio.NewReader(connection)
	for must(reader.ReadString('\n')) != "\r\n" {
	}
	return func() string {
		size := must(strconv.ParseUint(strings.TrimSpace(must(reader.ReadString('\n'))), 16, 32))
		chunk := make([]byte, size+2)
		must(io.ReadFull(reader, chunk))
		if size == 0 {
			return "the end"
		}
		if chunk[size-1] != '\n' {
			t.Errorf("the chunk %q ends no line", chunk)
		}
		return canonicalJSON(chunk)
	}
}

func TestGatewayStreamsSendEachMessageInItsOwnChunk(t *testing.T) {
	t.Parallel()
	p := newPair(t, startFlotilla(t), overGateway)
	follow := func(path, body string) func() {
		next := [2]func() string{chunksOf(t, p.sides[0].server, path, body), chunksOf(t, p.sides[1].server, path, body)}
		return func() { t.Helper(); p.agree([2]string{next[0](), next[1]()}) }
	}
	p.call("Lease.LeaseGrant", &pb.LeaseGrantRequest{ID: 1, TTL: 3600})
	renewed := follow("/v3/lease/keepalive", `{"ID": 1}{"ID": 2} {"ID": 1}`)
	for range 4 {
		renewed()
	}
	watched := follow("/v3/watch", `{"create_request": {"key": "YQ==", "prev_kv": true}} {"create_request": {"key": "Yg=="}}`)
	watched()
	watched()
	for _, key := range []string{"a", "b", "a"} {
		p.call("KV.Put", &pb.PutRequest{Key: []byte(key), Value: []byte(key), Lease: 1})
		watched()
	}
	p.call("KV.DeleteRange", &pb.DeleteRangeRequest{Key: []byte("a")})
	watched()
}

func TestPagesAnswerAsEtcdDoesInBothVersionsOfHTTP(t *testing.T) {
	t.Parallel()
	p := newPair(t, startFlotilla(t), overGRPC)
	var onlyHTTP2 http.Protocols
	onlyHTTP2.SetUnencryptedHTTP2(true)
	http2 := &http.Client{Transport: &http.Transport{Protocols: &onlyHTTP2}}
	read := func(client *http.Client, s *side, page string) string {
		httpStatus, text := fetch(client, must(http.NewRequest(http.MethodGet, s.url+page, nil)))
		// etcd runs the checks in any order.
		return fmt.Sprint(httpStatus, slices.Sorted(slices.Values(strings.Split(strings.TrimSpace(string(text)), "\n"))))
	}
	for _, alarm := range []pb.AlarmType{pb.AlarmType_NONE, pb.AlarmType_NOSPACE} {
		p.call("Maintenance.Alarm", &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: 7, Alarm: alarm})
		for _, page := range []string{
			"/health", "/health?serializable=true", "/health?exclude=NOSPACE", "/livez", "/livez?verbose", "/readyz",
			"/readyz?verbose", "/readyz?verbose&exclude=non_learner", "/readyz/linearizable_read?verbose",
		} {
			p.note("GET %s", page)
			for _, client := range []*http.Client{http.DefaultClient, http2} {
				p.agree([2]string{read(http.DefaultClient, p.sides[0], page), read(client, p.sides[1], page)})
			}
		}
	}
	for page, wanted := range map[string]string{
		"/version": `"etcdserver":"3\.7\.\d+"`,
		"/metrics": `grpc_server_handled_total\{grpc_code="OK",grpc_method="Alarm",[^}]*\} 2`,
		"/nothing": `^404`,
	} {
		if text := read(http2, p.sides[1], page); !regexp.MustCompile(wanted).MatchString(text) {
			t.Errorf("%s lacks %s: %.500s", page, wanted, text)
		}
	}
}
