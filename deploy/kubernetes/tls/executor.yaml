apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-executor
spec:
  template:
    spec:
      containers:
        - name: executor
          # Kubernetes' own gRPC probes don't speak TLS.
          startupProbe:
            grpc: null
            timeoutSeconds: 10
            exec:
              command: [tokenloom, health, "--address=127.0.0.1:50052", --ca-file=/tls/ca.crt, --server-name=tokenloom-executors]
          readinessProbe:
            grpc: null
            timeoutSeconds: 10
            exec:
              command: [tokenloom, health, "--address=127.0.0.1:50052", --ca-file=/tls/ca.crt, --server-name=tokenloom-executors]
          livenessProbe:
            grpc: null
            timeoutSeconds: 10
            exec:
              command: [tokenloom, health, "--address=127.0.0.1:50052", --ca-file=/tls/ca.crt, --server-name=tokenloom-executors]
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: tokenloom-tls}}
