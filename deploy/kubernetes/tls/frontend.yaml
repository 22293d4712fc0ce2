apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-frontend
spec:
  template:
    spec:
      containers:
        - name: frontend
          # Kubernetes' own gRPC probes don't speak TLS.
          readinessProbe:
            grpc: null
            timeoutSeconds: 10
            exec:
              command: [tokenloom, health, "--address=127.0.0.1:50051", --ca-file=/tls/ca.crt, --server-name=tokenloom]
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: tokenloom-tls}}
