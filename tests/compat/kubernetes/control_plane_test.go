package kubernetes

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
)

// pki is a directory of certificates that kubeadm made.
type pki string

// kubeadm refuses to advertise a loopback address. 192.0.2.1 is reserved for examples, and is only written down.
const kubeadmConfig = `
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {name: control-plane, criSocket: "unix://%[1]s/unused.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
certificatesDir: "%[1]s"
apiServer: {certSANs: ["%[2]s"]}
etcd: {local: {serverCertSANs: ["%[2]s"], peerCertSANs: ["%[2]s"]}}
`

func newPKI(t *testing.T) pki {
	p := pki(t.TempDir())
	require.NoError(t, os.WriteFile(p.file("kubeadm.yaml"), fmt.Appendf(nil, kubeadmConfig, p, host), 0o600))
	runToEnd(t, program(t, "KUBEADM"), "init", "phase", "certs", "all", "--config", p.file("kubeadm.yaml"))
	return p
}

func (p pki) file(name string) string { return filepath.Join(string(p), name) }

func (p pki) storeClientTLS(t *testing.T) *tls.Config {
	config, err := transport.TLSInfo{
		CertFile:      p.file("apiserver-etcd-client.crt"),
		KeyFile:       p.file("apiserver-etcd-client.key"),
		TrustedCAFile: p.file("etcd/ca.crt"),
	}.ClientConfig()
	require.NoError(t, err)
	return config
}

// kubeadmFlags are those of kubeadm 1.34's etcd manifest that are the same on every member.
func (p pki) kubeadmFlags() []string {
	return []string{
		"--cert-file=" + p.file("etcd/server.crt"),
		"--key-file=" + p.file("etcd/server.key"),
		"--trusted-ca-file=" + p.file("etcd/ca.crt"),
		"--client-cert-auth=true",
		"--peer-cert-file=" + p.file("etcd/peer.crt"),
		"--peer-key-file=" + p.file("etcd/peer.key"),
		"--peer-trusted-ca-file=" + p.file("etcd/ca.crt"),
		"--peer-client-cert-auth=true",
		"--snapshot-count=10000",
		"--feature-gates=InitialCorruptCheck=true",
		"--watch-progress-notify-interval=5s",
	}
}

// startAsEtcd starts Flotilla as kubeadm's manifest would: under the name etcd, with no subcommand.
func (c cluster) startAsEtcd(t *testing.T, p pki) {
	link := filepath.Join(t.TempDir(), "etcd")
	require.NoError(t, os.Symlink(program(t, "FLOTILLA"), link))
	// Three election timeouts without a primary rightly end every watch, and a loaded machine must not cause that.
	c.start(t, append([]string{link, "--shards=4", "--election-timeout=3000"}, p.kubeadmFlags()...)...)
}

type apiServer struct {
	*process
	dynamic.Interface
	url  string
	http *http.Client
}

func startAPIServer(t *testing.T, p pki, store cluster) *apiServer {
	token, port := rand.Text(), nextPort()
	require.NoError(t, os.WriteFile(p.file("tokens.csv"), []byte(token+",admin,admin,system:masters\n"), 0o600))
	server := &apiServer{url: fmt.Sprintf("https://%s:%d", host, port)}
	server.process = startProcess(t, program(t, "KUBE_APISERVER"),
		"--etcd-servers="+strings.Join(store.endpoints(), ","),
		"--etcd-cafile="+p.file("etcd/ca.crt"),
		"--etcd-certfile="+p.file("apiserver-etcd-client.crt"),
		"--etcd-keyfile="+p.file("apiserver-etcd-client.key"),
		"--bind-address="+host,
		"--advertise-address="+host,
		"--endpoint-reconciler-type=none",
		fmt.Sprint("--secure-port=", port),
		"--tls-cert-file="+p.file("apiserver.crt"),
		"--tls-private-key-file="+p.file("apiserver.key"),
		"--token-auth-file="+p.file("tokens.csv"),
		"--authorization-mode=RBAC",
		"--service-account-issuer="+server.url,
		"--service-account-key-file="+p.file("sa.pub"),
		"--service-account-signing-key-file="+p.file("sa.key"),
		"--service-cluster-ip-range=10.96.0.0/16",
	)
	config := &rest.Config{Host: server.url, BearerToken: token, QPS: -1}
	config.CAFile, config.WarningHandler = p.file("ca.crt"), rest.NoWarnings{}
	var err error
	server.http, err = rest.HTTPClientFor(config)
	require.NoError(t, err)
	server.Interface, err = dynamic.NewForConfigAndClient(config, server.http)
	require.NoError(t, err)
	server.awaitReady()
	return server
}

func (s *apiServer) awaitReady() { s.awaitPage(s.http, s.url+"/readyz") }
