# TLS on both hops, from the Secret tokenloom-tls with tls.crt, tls.key and ca.crt, as cert-manager writes it.
# The certificate must name the two Services: tokenloom and tokenloom-executors.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: tokenloom
    behavior: merge
    literals:
      - TOKENLOOM_TLS_CERT=/tls/tls.crt
      - TOKENLOOM_TLS_KEY=/tls/tls.key
      - TOKENLOOM_EXECUTOR_TLS_CA=/tls/ca.crt

patches:
  - path: frontend.yaml
  - path: executor.yaml
