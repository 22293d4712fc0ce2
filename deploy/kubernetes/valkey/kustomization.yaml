# A KV store that all executors share. Its password is the key `password` of the Secret tokenloom-valkey.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [valkey.yaml]

configMapGenerator:
  - name: tokenloom
    behavior: merge
    literals:
      - TOKENLOOM_KV_STORE=valkey://tokenloom-valkey:6379
      - TOKENLOOM_KV_STORE_PASSWORD_FILE=/valkey/password

patches:
  - path: executor.yaml
