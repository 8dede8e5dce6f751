# Three members with mutual TLS. tuning/README.md says what the nodes and the Secret must hold.
apiVersion: v1
kind: Service
metadata:
  name: flotilla
spec:
  clusterIP: None
  # No member is ready until it has found a quorum, which it looks up by these names.
  publishNotReadyAddresses: true
  selector: {app: flotilla}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: flotilla
spec:
  # A drain must leave a quorum.
  maxUnavailable: 1
  selector:
    matchLabels: {app: flotilla}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: flotilla
spec:
  serviceName: flotilla
  # Changing this changes no membership: see docs/operations.md.
  replicas: 3
  # In order, the first member would wait for ever for the second. Updates still go one at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: flotilla}
  template:
    metadata:
      labels: {app: flotilla}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: flotilla}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Otherwise every start would open the data files to the group.
        fsGroupChangePolicy: OnRootMismatch
        # The runtimes' default profiles refuse io_uring.
        seccompProfile: {type: Localhost, localhostProfile: flotilla.json}
      containers:
        - name: flotilla
          image: flotilla
          imagePullPolicy: IfNotPresent
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: DOMAIN
              value: flotilla.$(NAMESPACE).svc
          command:
            - flotilla
            - serve
            - --name=$(POD)
            - --data-dir=/var/lib/flotilla/data
            - --shards=4
            - --auto-compaction-retention=5m
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=https://$(POD).$(DOMAIN):2379
            - --initial-cluster=flotilla-0=https://flotilla-0.$(DOMAIN):2380,flotilla-1=https://flotilla-1.$(DOMAIN):2380,flotilla-2=https://flotilla-2.$(DOMAIN):2380
            - --cert-file=/tls/node.crt
            - --key-file=/tls/node.key
            - --trusted-ca-file=/tls/client-ca.crt
            - --client-cert-auth
            - --peer-cert-file=/tls/node.crt
            - --peer-key-file=/tls/node.key
            - --peer-trusted-ca-file=/tls/node-ca.crt
            - --peer-client-cert-auth
            # A new pod connects from its new address before DNS has it.
            - --peer-skip-client-san-verification
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # Whole cores with limits equal to requests: the static CPU manager then gives the pod cores of its own.
          # The quota is a third of the memory limit.
          resources:
            limits: {cpu: "4", memory: 12Gi}
          # Allows ten minutes to load the data.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          # Passes without a quorum, which a restart would not bring back.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/flotilla}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: flotilla-tls, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi}
