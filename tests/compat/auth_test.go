package compat

import (
	"hash/crc32"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.uber.org/zap"
	"google.golang.org/grpc/metadata"
)

func (g *generator) someUser() string {
	return oneOf(g, "alice", "alice", "bob", "bob", "carol", sometimes(g, 2, "root"))
}

func (g *generator) someRole() string {
	return oneOf(g, "reader", "reader", "writer", "writer", "spare", sometimes(g, 2, "root"))
}

func (g *generator) logIn(user string) {
	g.call("Auth.Authenticate", &pb.AuthenticateRequest{Name: user, Password: "secret"})
}

func (g *generator) authStep() {
	user, role := g.someUser(), g.someRole()
	key, end := g.span()
	switch kind := g.IntN(40); {
	case kind < 4:
		g.call("Auth.UserAdd", &pb.AuthUserAddRequest{Name: user, Password: "secret"})
	case kind < 5:
		g.call("Auth.UserDelete", &pb.AuthUserDeleteRequest{Name: user})
	case kind < 6 && user != "root":
		g.call("Auth.UserChangePassword", &pb.AuthUserChangePasswordRequest{Name: user, Password: oneOf(g, "secret", "secret", "other")})
	case kind < 11:
		g.call("Auth.UserGrantRole", &pb.AuthUserGrantRoleRequest{User: user, Role: role})
	case kind < 12:
		g.call("Auth.UserRevokeRole", &pb.AuthUserRevokeRoleRequest{Name: user, Role: role})
	case kind < 14 && user != "": // etcd takes the empty name for an anonymous caller's own.
		g.call("Auth.UserGet", &pb.AuthUserGetRequest{Name: user})
	case kind < 15:
		g.call("Auth.UserList", &pb.AuthUserListRequest{})
	case kind < 18:
		g.call("Auth.RoleAdd", &pb.AuthRoleAddRequest{Name: role})
	case kind < 19:
		g.call("Auth.RoleDelete", &pb.AuthRoleDeleteRequest{Role: role})
	case kind < 26:
		// A span keeps its access: granted another, etcd may or may not drop the old one.
		access := authpb.Permission_Type(crc32.ChecksumIEEE(slices.Concat(key, end, []byte(role))) % 3)
		permission := &authpb.Permission{PermType: access, Key: key, RangeEnd: end}
		g.call("Auth.RoleGrantPermission", &pb.AuthRoleGrantPermissionRequest{Name: role, Perm: permission})
	case kind < 29:
		g.call("Auth.RoleRevokePermission", &pb.AuthRoleRevokePermissionRequest{Role: role, Key: key, RangeEnd: end})
	case kind < 31:
		g.call("Auth.RoleGet", &pb.AuthRoleGetRequest{Role: role})
	case kind < 32:
		g.call("Auth.RoleList", &pb.AuthRoleListRequest{})
	case kind < 33:
		g.call("Auth.AuthStatus", &pb.AuthStatusRequest{})
	default:
		g.logIn(user)
	}
}

func (g *generator) operatorStep() {
	switch g.IntN(6) {
	case 0:
		g.compact()
	case 1:
		g.call("Maintenance.Status", &pb.StatusRequest{})
	case 2:
		g.call("Maintenance.Alarm", &pb.AlarmRequest{})
	case 3:
		g.call("Maintenance.Defragment", &pb.DefragmentRequest{})
	case 4:
		g.call("Maintenance.Hash", &pb.HashRequest{})
	case 5:
		g.call("Cluster.MemberList", &pb.MemberListRequest{})
	}
}

func (g *generator) enableAuth() {
	g.noEmptySpans = true
	g.logIn("root")
	g.call("Auth.AuthEnable", &pb.AuthEnableRequest{})
	g.call("Auth.UserAdd", &pb.AuthUserAddRequest{Name: "root", Password: "secret"})
	g.call("Auth.AuthEnable", &pb.AuthEnableRequest{})
	g.call("Auth.UserGrantRole", &pb.AuthUserGrantRoleRequest{User: "root", Role: "root"})
	g.call("Auth.AuthEnable", &pb.AuthEnableRequest{})
	g.logIn("root")
}

func TestRandomUsersAreAllowedWhatEtcdAllowsThem(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64) {
		g := newGenerator(newPair(t, startFlotilla(t), overGRPC), seed)
		g.enableAuth()
		for range 3000 {
			g.user = g.someUser()
			switch kind := g.IntN(40); {
			case kind < 12:
				g.user = "root"
				g.authStep()
			case kind < 15:
				g.authStep()
			case kind < 16:
				g.operatorStep()
			case kind < 17:
				key, end := g.span()
				newWatches(g).create(&pb.WatchCreateRequest{Key: key, RangeEnd: end})
			default:
				g.dataStep()
			}
		}
		g.user = "root"
		g.call("Auth.AuthDisable", &pb.AuthDisableRequest{})
		g.user = ""
		g.call("KV.Range", &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
		g.reached("Authenticate", "Put", "Txn", "RoleGrantPermission", "AuthDisable", "etcdserver: permission denied",
			"etcdserver: user name is empty", "rpc error: code = PermissionDenied desc = etcdserver: permission denied")
	})
}

func TestTheGoClientLogsInAgainWhenItsTokenLapses(t *testing.T) {
	t.Parallel()
	ctx, node := patiently(t), startFlotilla(t)
	admin := node.client(t)
	must(admin.UserAdd(ctx, "root", "secret"))
	must(admin.UserGrantRole(ctx, "root", "root"))
	root := must(clientv3.New(clientv3.Config{Endpoints: []string{node.url}, Username: "root", Password: "secret", Logger: zap.NewNop()}))
	defer root.Close()
	must(admin.AuthEnable(ctx))
	written := must(root.Put(ctx, "key", "value"))
	// Setting a password ends the user's tokens.
	must(root.UserChangePassword(ctx, "root", "secret"))
	if changes := <-root.Watch(ctx, "key", clientv3.WithRev(written.Header.Revision)); len(changes.Events) != 1 {
		t.Fatalf("the watch gave %v", changes)
	}
}

func TestACallOutlivesItsTokensExpiryButNotItsRevocation(t *testing.T) {
	t.Parallel()
	ctx, node := patiently(t), startFlotillaCluster(t, 1, "--auth-token-ttl=15")[0]
	plain := node.client(t)
	must(plain.UserAdd(ctx, "root", "secret"))
	must(plain.UserGrantRole(ctx, "root", "root"))
	locks := v3lockpb.NewLockClient(plain.ActiveConnection())
	request := func() *v3lockpb.LockRequest {
		return &v3lockpb.LockRequest{Name: []byte("name"), Lease: int64(must(plain.Grant(ctx, 3600)).ID)}
	}
	held, waiters := must(locks.Lock(ctx, request())), []*v3lockpb.LockRequest{request(), request()}
	must(plain.AuthEnable(ctx))
	root := must(clientv3.New(clientv3.Config{Endpoints: []string{node.url}, Username: "root", Password: "secret", Logger: zap.NewNop()}))
	defer root.Close()

	login := must(plain.Authenticate(ctx, "root", "secret"))
	aging := metadata.AppendToOutgoingContext(ctx, "token", login.Token)
	watches := must(pb.NewWatchClient(plain.ActiveConnection()).Watch(aging))
	var locked []<-chan error
	for index, waiter := range waiters {
		locked = append(locked, inBackground(func() error { _, err := locks.Lock(aging, waiter); return err }))
		awaitContenders(t, root, "name", int64(2+index))
	}
	refusal := func() string {
		create := &pb.WatchCreateRequest{Key: []byte("name/"), RangeEnd: []byte("name0")}
		check(t, watches.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
		return must(watches.Recv()).CancelReason
	}
	if reason := refusal(); reason != "" {
		t.Fatalf("before the expiry a watch was refused: %s", reason)
	}
	eventually(t, "the token expires", func() bool {
		// Each use renews it.
		time.Sleep(20 * time.Second)
		_, err := plain.Get(aging, "key")
		return err != nil
	})

	if reason := refusal(); !strings.Contains(reason, "invalid auth token") {
		t.Errorf("after the expiry a new watch got %q", reason)
	}
	must(root.Delete(ctx, string(held.Key)))
	check(t, <-locked[0])
	if changes := must(watches.Recv()); len(changes.Events) != 1 {
		t.Errorf("after the expiry the open watch got %v", changes)
	}

	must(root.UserChangePassword(ctx, "root", "secret"))
	must(root.Revoke(ctx, clientv3.LeaseID(waiters[0].Lease)))
	if changes, err := watches.Recv(); err == nil || !strings.Contains(err.Error(), "permission denied") {
		t.Errorf("after the revocation the open watch got %v, %v", changes, err)
	}
	if <-locked[1] == nil {
		t.Error("a revoked token won the lock")
	}
	awaitContenders(t, root, "name", 0)
}
