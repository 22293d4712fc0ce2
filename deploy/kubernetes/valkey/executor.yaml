apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-executor
spec:
  template:
    spec:
      containers:
        - name: executor
          volumeMounts:
            - {name: valkey, mountPath: /valkey, readOnly: true}
      volumes:
        - {name: valkey, secret: {secretName: tokenloom-valkey}}
