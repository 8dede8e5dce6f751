package compat

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// mutualTLS makes one certificate for the server at address and for the client named user.
func mutualTLS(t *testing.T, address, user string) (flags []string, client *tls.Config) {
	key, expiry := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), time.Now().Add(time.Hour)
	authority := &x509.Certificate{Subject: pkix.Name{CommonName: "authority"}, NotAfter: expiry, IsCA: true, BasicConstraintsValid: true}
	leaf := &x509.Certificate{Subject: pkix.Name{CommonName: user}, NotAfter: expiry, IPAddresses: []net.IP{net.ParseIP(address)}}
	write := func(flag, kind string, content []byte) []byte {
		path, text := filepath.Join(t.TempDir(), flag), pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: content})
		check(t, os.WriteFile(path, text, 0o600))
		flags = append(flags, "--"+flag+"="+path)
		return text
	}
	sign := func(flag string, certificate *x509.Certificate) []byte {
		certificate.NotBefore = time.Now().Add(-time.Hour)
		return write(flag, "CERTIFICATE", must(x509.CreateCertificate(rand.Reader, certificate, authority, key.Public(), key)))
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(sign("trusted-ca-file", authority))
	pair := must(tls.X509KeyPair(sign("cert-file", leaf), write("key-file", "PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(key)))))
	return append(flags, "--client-cert-auth=true"), &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}
}

func TestACertificateNamesTheUserOfGRPCButNotOfTheGateway(t *testing.T) {
	t.Parallel()
	secureURL := strings.Replace(freeURL(), "http", "https", 1)
	flags, config := mutualTLS(t, must(url.Parse(secureURL)).Hostname(), "alice")
	ctx, admin := patiently(t), startFlotillaCluster(t, 1, append(flags, alsoListen+secureURL)...)[0].client(t)
	must(admin.UserAdd(ctx, "root", "secret"))
	must(admin.UserGrantRole(ctx, "root", "root"))
	must(admin.UserAddWithOptions(ctx, "alice", "", &clientv3.UserAddOptions{NoPassword: true}))
	must(admin.RoleAdd(ctx, "owner"))
	must(admin.RoleGrantPermission(ctx, "owner", "a", "", clientv3.PermissionType(clientv3.PermReadWrite)))
	must(admin.UserGrantRole(ctx, "alice", "owner"))
	must(admin.AuthEnable(ctx))

	alice := must(clientv3.New(clientv3.Config{Endpoints: []string{secureURL}, TLS: config.Clone(), Logger: zap.NewNop()}))
	defer alice.Close()
	must(alice.Put(ctx, "a", strings.Repeat("v", 1<<20)))
	if length := len(must(alice.Get(ctx, "a")).Kvs[0].Value); length != 1<<20 {
		t.Errorf("the value came back with %d bytes", length)
	}
	if _, err := alice.Put(ctx, "b", ""); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("a put of another's key gave %v", err)
	}
	for _, http2 := range []bool{false, true} {
		web := &http.Client{Transport: &http.Transport{TLSClientConfig: config.Clone(), ForceAttemptHTTP2: http2}}
		_, text := fetch(web, must(http.NewRequest(http.MethodPost, secureURL+"/v3/kv/range", strings.NewReader(`{"key": "YQ=="}`))))
		if !strings.Contains(string(text), "user name is empty") {
			t.Errorf("the gateway answered %.200s", text)
		}
	}
}
