# Puts Flotilla in kubeadm's static pod for etcd. The flags, certificates and probes stay as kubeadm writes them.
spec:
  securityContext:
    # kubeadm's keys and data directory are root's alone, and etcd's image runs as root too.
    runAsUser: 0
    runAsGroup: 0
    # The runtime's default profile, which kubeadm asks for, refuses io_uring.
    seccompProfile: {type: Localhost, localhostProfile: flotilla.json}
  containers:
    - name: etcd
      image: flotilla
      imagePullPolicy: IfNotPresent
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
