apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [executor.yaml, frontend.yaml]
# Either or both:
# components: [tls, valkey]

# Any flag of either service can go here, as its TOKENLOOM_ variable.
configMapGenerator:
  - name: tokenloom
    literals:
      - TOKENLOOM_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      # Each pod resolves a branch for itself, so name a commit:
      # - TOKENLOOM_REVISION=12fd25f77366fa6b3b4b768ec3050bf629380bac
      - TOKENLOOM_LOG_FORMAT=json
      - TOKENLOOM_DRAIN_SECONDS=60

# Build these from the Dockerfile, and give each a newName in your own registry.
images:
  - {name: tokenloom-frontend, newTag: 0.2.0}
  - {name: tokenloom-executor-cuda, newTag: 0.2.0}
