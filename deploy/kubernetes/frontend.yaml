apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-frontend
spec:
  replicas: 2
  selector:
    matchLabels: &labels {app: tokenloom-frontend}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # The Service named tokenloom would otherwise set TOKENLOOM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than the preStop sleep and TOKENLOOM_DRAIN_SECONDS together.
      terminationGracePeriodSeconds: 75
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: frontend
          image: tokenloom-frontend
          args:
            - frontend
            - --host=0.0.0.0
            - --port=50051
            - --http-port=8000
            - --executor=tokenloom-executors:50052
            - --metrics-port=9464
          envFrom:
            - configMapRef: {name: tokenloom}
          env:
            # For a gated or private model.
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenloom-hub, key: token, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          startupProbe: {tcpSocket: {port: 50051}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 5}
          # Not gRPC health, which also fails while no executor is up. A restart wouldn't mend that.
          livenessProbe: {tcpSocket: {port: 50051}, periodSeconds: 20, failureThreshold: 6}
          lifecycle:
            # Lets the Service drop this pod before it starts refusing calls.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenloom
spec:
  selector: {app: tokenloom-frontend}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenloom-frontend
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tokenloom-frontend}
