package compat

import (
	"os"
	"path/filepath"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

func TestAJWTServesCallsOnKeys(t *testing.T) {
	t.Parallel()
	secret := filepath.Join(t.TempDir(), "secret")
	check(t, os.WriteFile(secret, []byte("a secret that signs every token!"), 0o600))
	member := startFlotillaCluster(t, 1, "--bcrypt-cost=4", "--auth-token=jwt,sign-method=HS256,priv-key="+secret)[0]
	anonymous, ctx := member.client(t), patiently(t)
	must(anonymous.UserAdd(ctx, "root", "password"))
	must(anonymous.UserGrantRole(ctx, "root", "root"))
	must(anonymous.AuthEnable(ctx))

	config := clientv3.Config{Endpoints: anonymous.Endpoints(), Username: "root", Password: "password", Logger: zap.NewNop()}
	root := must(clientv3.New(config))
	defer root.Close()
	must(root.Put(ctx, "key", "value"))
	if found := must(root.Get(ctx, "key")); found.Count != 1 {
		t.Fatalf("the key was not stored: %v", found)
	}
}
