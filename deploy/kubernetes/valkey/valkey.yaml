apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-valkey
spec:
  # A second pod would be a second store, with other contents.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels {app: tokenloom-valkey}
  template:
    metadata:
      labels: *labels
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999}
      containers:
        - name: valkey
          image: valkey/valkey:9
          command: [valkey-server]
          # It evicts at maxmemory, and writes nothing to disk, since KV reveals prompts.
          args:
            - --port
            - "6379"
            - --maxmemory
            - 12gb
            - --maxmemory-policy
            - allkeys-lru
            - --save
            - ""
            - --requirepass
            - $(PASSWORD)
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: tokenloom-valkey, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          # A third more than maxmemory, for fragmentation and connections' buffers.
          resources:
            requests: {cpu: "1", memory: 16Gi}
            limits: {memory: 16Gi}
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 5}
          livenessProbe: {tcpSocket: {port: 6379}, periodSeconds: 20, failureThreshold: 6}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenloom-valkey
spec:
  selector: {app: tokenloom-valkey}
  ports:
    - {name: valkey, port: 6379}
---
# Whoever can read the store can recover prompts, and whoever can write it can change answers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenloom-valkey
spec:
  podSelector:
    matchLabels: {app: tokenloom-valkey}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: tokenloom-executor}
