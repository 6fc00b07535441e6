apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: ".*", newTag: cuda} # Matches any image name that the base sets.
patches:
  - path: deployment.yaml
