apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-executor
spec:
  replicas: 2
  # A surge would wait for a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: &labels {app: tokenloom-executor}
  template:
    metadata:
      labels: *labels
    spec:
      # The Service named tokenloom would otherwise set TOKENLOOM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than TOKENLOOM_DRAIN_SECONDS.
      terminationGracePeriodSeconds: 75
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: executor
          image: tokenloom-executor-cuda
          args: [executor, --host=0.0.0.0, --port=50052, --device=cuda]
          envFrom:
            - configMapRef: {name: tokenloom}
          env:
            # For a gated or private model.
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenloom-hub, key: token, optional: true}
          ports:
            - {name: grpc, containerPort: 50052}
          resources:
            requests: {cpu: "2", memory: 8Gi, nvidia.com/gpu: 1}
            limits: {nvidia.com/gpu: 1}
          # Half an hour to download and load the model.
          startupProbe: {grpc: {port: 50052}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50052}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50052}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        # With --tensor-parallel, NCCL needs more than a container's default of 64 MB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
# Headless: its name resolves to every ready executor, and each frontend links to them all.
apiVersion: v1
kind: Service
metadata:
  name: tokenloom-executors
spec:
  clusterIP: None
  selector: {app: tokenloom-executor}
  ports:
    - {name: grpc, port: 50052}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenloom-executor
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tokenloom-executor}
---
# An executor asks for no token, and believes what a frontend says about the tenant.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenloom-executor
spec:
  podSelector:
    matchLabels: {app: tokenloom-executor}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: tokenloom-frontend}
